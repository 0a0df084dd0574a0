"""Finds the longest text on which a recomputed LoRA step fits a card of 16 GB.

python -m benchmarks.counts.longest [--sizes 1B 3B 8B] [--weights float16 int8 int4]

It counts three layers for a T4. Each further layer adds its weights, its state and its input.
"""

from __future__ import annotations

import argparse
import functools
import math
import subprocess
import sys
import tempfile

import tensorflow as tf

from benchmarks.common import timing
from benchmarks.counts import long_texts
from benchmarks.counts.long_texts import ARCHITECTURES, WEIGHTS, Architecture

BUDGET = 14e9  # the rest of the card is CUDA's
_STEP, _DEPTH = 512, 3
# The bytes for each of a layer's attention scores, as a first guess.
_METHODS = {"autocast+recompute": 6, "autocast+float32": 12}
_COUNT = """import pathlib, sys
from benchmarks.counts import compiling
print(compiling.count(pathlib.Path(sys.argv[1]), "T4").total)"""


@functools.cache
def weight_bytes(architecture: Architecture, weights: str) -> tuple[int, int]:
    """Of one layer, and of all. An adapter also has a gradient and two moments, in float32."""
    model = long_texts.made_up(architecture._replace(depth=1), weights)
    layer, whole = (
        sum(
            math.prod(w.shape) * (16 if w.trainable else tf.as_dtype(w.dtype).size)
            for w in x.weights
        )
        for x in (model.blocks[0], model)
    )
    return layer, whole + (architecture.depth - 1) * layer


def counted(size: str, weights: str, length: int, method: str) -> int:
    """Each export has a process of its own, since TensorFlow does not give its memory back."""
    run = functools.partial(subprocess.run, check=True, stdout=subprocess.PIPE)
    flags = f"--size {size} --weights {weights} --length {length} --depth {_DEPTH} --methods"
    with tempfile.TemporaryDirectory() as folder:
        run([sys.executable, "-m", long_texts.__name__, folder, *flags.split(), method])
        step = f"{folder}/{method}.json.gz"
        return int(run([".venv-cuda/bin/python", "-c", _COUNT, step]).stdout)


def longest(size: str, weights: str, method: str) -> str:
    layer, whole = weight_bytes(ARCHITECTURES[size], weights)
    sizes, depth = ARCHITECTURES[size][:2]
    totals: dict[int, int] = {}

    def fits(length: int) -> bool:
        if length not in totals:
            totals[length] = counted(size, weights, length, method)
            totals[length] += (depth - _DEPTH) * (layer + 4 * sizes.width * length)
            print(size, weights, method, length, f"{totals[length] / 1e9:.2f} GB", flush=True)
        return totals[length] <= BUDGET

    if whole > BUDGET:
        return "none"
    length, for_scores = 0, _METHODS[method] * sizes.heads
    while whole + length * (4 * sizes.width * (depth + 8) + for_scores * length) < BUDGET:
        length += _STEP
    while length and not fits(length):
        length -= _STEP
    while fits(length + _STEP):
        length += _STEP
    return f"{length:,} ({totals[length] / 1e9:.1f} GB)" if length else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=ARCHITECTURES, default=["1B", "3B", "8B"])
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    options = parser.parse_args()
    rows = [
        [size, weights, *(longest(size, weights, method) for method in _METHODS)]
        for size in options.sizes
        for weights in options.weights
    ]
    timing.table(["size", "weights", "tokens", "with a batch in float32"], rows)


if __name__ == "__main__":
    main()
