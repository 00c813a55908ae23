"""Writes a model in each quantized format, and four random adapters for it, for compare.py."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from adapters import save_adapter
from quantizer import FORMATS, quantize

from paceline.models.hub import locate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    source = locate(arguments.model, None, 1)
    for name in ("gptq", "fp8"):
        quantize(source, arguments.folder / name, FORMATS[name])
    for index in range(4):
        save_adapter(source, arguments.folder / f"a{index}", index, spread=0.002, r=16)
