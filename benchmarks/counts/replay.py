"""Times exported training steps through JAX, on whatever device it finds. No TensorFlow needed.

python -m benchmarks.counts.replay FOLDER/convnet [FOLDER/resnet50 ...]
"""

from __future__ import annotations

import argparse
import gzip
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend

from benchmarks.common import timing
from benchmarks.counts import hlo

_SETTLING_STEPS = 32


def made(recipe: dict[str, Any], random: np.random.Generator) -> np.ndarray:
    if "values" in recipe:
        return np.array(recipe["values"], recipe["dtype"]).reshape(recipe["shape"])
    if "below" in recipe:
        return random.integers(0, recipe["below"], recipe["shape"], recipe["dtype"])
    normal = random.standard_normal(recipe["shape"], dtype="float32")
    return (recipe["mean"] + recipe["deviation"] * normal).astype(recipe["dtype"])


class Replay:
    def __init__(self, program: dict[str, Any], values: Sequence[np.ndarray] | None = None) -> None:
        self.steps = 0
        self.program, random = program, np.random.default_rng(0)
        options = backend.get_compile_options(num_replicas=1, num_partitions=1)
        self.executable = backend.get_backend().compile_and_load(
            program["stablehlo"], jax.devices()[:1], options
        )
        values = values or [made(recipe, random) for recipe in program["arguments"]]
        with jax.enable_x64(True):  # for the counters
            self.arguments = [jax.numpy.array(value, copy=True) for value in values]

    def step(self) -> float:
        """Runs one step, whose state feeds the next, and waits for its loss as `fit` does."""
        outputs = [
            out[0]
            for out in self.executable.execute_sharded(
                self.arguments
            ).disassemble_into_single_device_arrays()
        ]
        self.steps += 1
        for argument, output in self.program["feedback"]:
            self.arguments[argument] = outputs[output]
        return float(outputs[0])

    @property
    def applied(self) -> int:
        """A step that only generates has no optimizer, and always counts."""
        place = self.program.get("iterations")
        return self.steps if place is None else int(self.arguments[place])

    @property
    def bytes_moved(self) -> float:
        return float(self.executable.cost_analysis()["bytes accessed"])

    @property
    def bytes_held(self) -> int:
        return hlo.bytes_held(self.executable.get_compiled_memory_stats())


def compare(folder: Path, rounds: int, calls: int) -> None:
    paths = {path.name.removesuffix(".json.gz"): path for path in sorted(folder.glob("*.json.gz"))}
    if "stock" not in paths:
        raise SystemExit(
            f"{folder} has no stock.json.gz. Run `python -m benchmarks.counts.export` first."
        )

    def load(name: str) -> Replay:
        return Replay(json.loads(gzip.decompress(paths[name].read_bytes())))

    # One first and alone, so that the kernels that all share are tuned on an idle device.
    replays = {name: load(name) for name in ("stock", "float32") if name in paths}
    with ThreadPoolExecutor() as pool:
        others = [name for name in paths if name not in replays]
        replays.update(zip(others, pool.map(load, others), strict=True))
    steps = {name: replay.step for name, replay in replays.items()}
    timing.interleaved(steps, 1, _SETTLING_STEPS)
    before = {name: replay.applied for name, replay in replays.items()}
    times = timing.interleaved(steps, rounds, calls)
    stock = replays["stock"]
    skipped = {name: rounds * calls - (r.applied - before[name]) for name, r in replays.items()}
    timing.show(
        f"{folder.name} on {jax.devices()[0].device_kind}",
        times,
        "stock",
        bytes={name: f"{r.bytes_moved / stock.bytes_moved:.3f}" for name, r in replays.items()},
        memory={name: f"{r.bytes_held / stock.bytes_held:.3f}" for name, r in replays.items()},
        skipped={name: str(count) for name, count in skipped.items()},
    )
    if max(skipped.values()) > rounds * calls / 100:
        raise SystemExit("A contender skipped over 1% of its steps, so its time is too low.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each with one model's programs")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--calls", type=int, default=16, help="steps per round")
    options = parser.parse_args(arguments)
    for folder in options.folders:
        compare(folder, options.rounds, options.calls)


if __name__ == "__main__":
    main()
