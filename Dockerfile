# Untried: this image has not been built. See docs/hosts.md.
FROM python:3.14-slim

# KubeRay's probes call wget, and its jobs need the dashboard in ray[default].
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -r /var/lib/apt/lists
COPY pyproject.toml README.md /paceline/
COPY src /paceline/src
RUN pip install --no-cache-dir '/paceline[ray]' 'ray[default]'

RUN useradd --create-home --uid 1000 paceline
USER paceline
WORKDIR /home/paceline
ENV RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["paceline", "serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
