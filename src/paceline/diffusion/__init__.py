"""The image engine: diffusers' pipelines, batched, cached and divided among ranks."""
