"""Times image generation against diffusers itself.

    python benchmarks/pictures.py [FOLDER]

With no folder it saves a random pipeline of --family, large enough to take seconds a picture.
"""

import argparse
import base64
import io
import itertools
import math
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import numpy as np
import psutil
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny_pipelines
from servers import Server

_HEADS = {"attention_head_dim": 64, "num_attention_heads": 6}
_SHAPES = {
    "flux": _HEADS | {"num_layers": 4, "num_single_layers": 8, "axes_dims_rope": [16, 24, 24]},
    "sd3": _HEADS | {"num_layers": 8},
    "qwen": _HEADS | {"num_layers": 12, "axes_dims_rope": [16, 24, 24]},
}
_prompts = (f"picture number {it} of a lighthouse" for it in itertools.count())


def save_random(folder, family):
    torch.manual_seed(0)
    pipeline = tiny_pipelines.FAMILIES[family](**_SHAPES[family])
    # Random weights on the timestep's fast frequencies would leave no two steps alike.
    weight = pipeline.transformer.time_text_embed.timestep_embedder.linear_1.weight.data
    weight.unflatten(1, (2, -1))[..., :96] = 0
    pipeline.save_pretrained(folder)
    return folder


def timed(work):
    time.sleep(0.5)
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def psnr(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def main(folder, options):
    size, steps, rounds = options.size, options.steps, range(options.rounds)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        folder, dtype=getattr(torch, options.dtype)
    )
    pipeline.set_progress_bar_config(disable=True)

    def directly(prompt):
        settings = {"width": size, "height": size, "num_inference_steps": steps}
        return pipeline(prompt, generator=torch.Generator().manual_seed(1), **settings).images[0]

    def ask(server, prompt):
        extra = {"seed": 1, "num_inference_steps": steps}
        answer = server.openai.images.generate(
            prompt=prompt, size=f"{size}x{size}", extra_body=extra
        )
        return Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json)))

    def against(server, other):
        """Median seconds of each side, taking turns, and the last pictures' PSNR."""
        ask(server, "warm"), other("warm")
        pairs = [
            (timed(lambda it=it: ask(server, it)), timed(lambda it=it: other(it)))
            for it in itertools.islice(_prompts, len(rounds))
        ]
        ours, theirs = (statistics.median(it[side][0] for it in pairs) for side in (0, 1))
        quality = psnr(pairs[-1][0][1], pairs[-1][1][1])
        return f"{ours:.2f} s against {theirs:.2f} s ({theirs / ours:.3f}x), PSNR {quality:.1f} dB"

    def memory(server):
        (replica,) = server.replicas()
        resident = [psutil.Process(it).memory_info().rss >> 20 for it in replica["pids"]]
        return f"transformer {[it >> 20 for it in replica['denoiser_bytes']]} MiB, RSS {resident}"

    flags = "--dtype", options.dtype
    with Server(folder, *flags) as plain:
        fresh = memory(plain)
        if "one" in options.parts:
            print("one, against diffusers:", against(plain, directly), flush=True)
        if "batch" in options.parts:
            with ThreadPoolExecutor(8) as pool:
                for _ in range(2):
                    together, apart = (
                        timed(lambda m=m: list(m(lambda _: ask(plain, next(_prompts)), range(8))))[
                            0
                        ]
                        for m in (pool.map, map)
                    )
                    print(f"8 at once: {together:.2f} s; in turn: {apart:.2f} s", flush=True)
        if "tp" in options.parts:
            with Server(folder, *flags, "-tp", 2) as divided:
                print("-tp 1:", fresh, "\n-tp 2:", memory(divided))
                print("-tp 2, against -tp 1:", against(divided, lambda it: ask(plain, it)))
        for threshold in (0.1, 0.3) if "cache" in options.parts else ():
            with Server(folder, *flags, "--step-cache", threshold) as cached:
                print(f"--step-cache {threshold}:", against(cached, lambda it: ask(plain, it)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--family", choices=_SHAPES, default="qwen")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--parts", nargs="+", default=["one", "batch", "tp", "cache"])
    arguments = parser.parse_args()
    diffusers.utils.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.folder or save_random(scratch, arguments.family), arguments)
