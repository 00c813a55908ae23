"""Times embeddings through HTTP against sentence-transformers in process, in turns."""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import sentence_transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from servers import Server

WORDS = " ".join(page for _, page in sorted(topics.items())).split()
TEXTS = 512


def texts_of(seed):
    """From 4 to 160 words, with as many short ones as long ones on a scale of logarithms."""
    draw = random.Random(seed)
    starts = (draw.randrange(len(WORDS) - 160) for _ in range(TEXTS))
    return [" ".join(WORDS[it : it + int(4 * 40 ** draw.random())]) for it in starts]


def rate(embed, texts, size, callers):
    calls = [texts[start : start + size] for start in range(0, len(texts), size)]
    time.sleep(1)
    with ThreadPoolExecutor(callers) as pool:
        started = time.perf_counter()
        list(pool.map(embed, calls))
        return len(texts) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    library = sentence_transformers.SentenceTransformer(arguments.model)
    # Its default of 32 is slower on texts of mixed length, which it has to pad.
    speeds = {
        it: rate(partial(library.encode, batch_size=it), texts_of(99)[:128], TEXTS, 1)
        for it in (2, 4, 8, 32)
    }
    theirs_at_best = partial(library.encode, batch_size=max(speeds, key=speeds.get))
    with Server(arguments.model) as server:

        def served(texts):
            cut = {"truncate_prompt_tokens": -1}
            server.openai.embeddings.create(model="m", input=texts, extra_body=cut)

        print("| Texts a call | Callers | Paceline | sentence-transformers | Lead |")
        print("|---|---|---|---|---|")
        for size, callers in [(TEXTS, 1), (32, 1), (1, 1), (1, 16)]:
            rounds = [texts_of(seed) for seed in range(arguments.rounds)]
            pairs = [
                (rate(served, it, size, callers), rate(theirs_at_best, it, size, 1))
                for it in rounds
            ]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            print(
                f"| {size} | {callers} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
