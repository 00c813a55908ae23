"""The KL divergence of each --quantization from the model as it is saved.

It scores what llama.cpp's `llama-perplexity -c 512 --kl-divergence` does: the second half of each
512 tokens. Give that the text which this writes.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from engines import cpu_engine, request

from paceline.chat.tokenizer import Tokenizer
from paceline.engine.batching import flatten
from paceline.engine.sequence import Sequence
from paceline.models.hub import locate

CHUNK, CHUNKS = 512, 12


def distributions(folder, tokens, rounding):
    with cpu_engine(folder, rounding=rounding) as engine:
        for start in range(0, CHUNK * CHUNKS, CHUNK):
            asked = request(0, tokens[start : start + CHUNK], 0, prompt_logprobs=0)
            engine.scheduler.add(Sequence(asked))
            step, _ = flatten(engine.scheduler.schedule(CHUNK), engine.scheduler.pool.touched)
            engine.stage.expect(step)
            yield engine.stage.run()[CHUNK // 2 : CHUNK - 1].log_softmax(-1)
            engine.scheduler.land()
            engine.scheduler.remove(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="where to write the text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    text = " ".join(word for _, page in sorted(topics.items()) for word in page.split())
    arguments.text.write_text(text)
    torch.set_num_threads(1)
    folder = locate(arguments.model, None, 1)
    tokens = Tokenizer(folder).encode(text, False).tolist()
    exact = list(distributions(folder, tokens, None))
    for rounding in ("int8", "int4"):
        pairs = zip(exact, distributions(folder, tokens, rounding), strict=True)
        each = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs])
        print(f"{rounding}: mean {each.mean():.5f}, p99 {each.quantile(0.99):.4f}")


if __name__ == "__main__":
    main()
