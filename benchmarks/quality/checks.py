"""`autocast`'s comparison with float32: whether it raises false alarms, and what it costs."""

from __future__ import annotations

import concurrent.futures
import functools
import multiprocessing
import re
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

import tf_mixed
from benchmarks.common import measuring, timing
from benchmarks.quality import pretrained
from benchmarks.zoo import architectures, models, workloads
from benchmarks.zoo.llama import Llama
from tf_mixed.fit import guards, hooks

TOKENS, WORDS = 1024, 32768


def _seconds_of_check(model: keras.Model, function: str, data: Any) -> float:
    """Makes the check that stands before one of the model's functions, and takes no step."""
    getattr(model, f"make_{function}")()
    guard: Any = hooks.guard_of(model, function)
    guard.check.steps += 2**20  # so that a check is due
    start = time.perf_counter()
    with guard.check.around(data, 0):
        return time.perf_counter() - start


def _alarm(name: str, model: keras.Model, x: Any, y: Any, loss: Any) -> list[str]:
    tf_mixed.autocast(model).compile("sgd", loss, jit_compile=True)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        seconds = [_seconds_of_check(model, name, (x, y)) for name in (guards.TRAIN, guards.TEST)]
    alarms = [str(warning.message) for warning in said if warning.category is UserWarning]
    return [name, *(f"{value:.1f}" for value in seconds), " ".join(alarms) or "none"]


def alarms() -> None:
    rows = []
    for name, build in workloads.MODELS.items():
        found = measuring.build(functools.partial(build, False), "float32")
        rows.append(_alarm(name, *found, models.CLASSIFY["loss"]))
    for name, builder in architectures.REAL.items():
        *found, settings = measuring.build(builder, "float32")
        rows.append(_alarm(name, *found, settings["loss"]))
    for name, make in pretrained.TASKS.items():
        task = make()
        batch = keras.tree.map_structure(lambda array: array[: pretrained.BATCH], task.train)
        rows.append(_alarm(name, measuring.build(task.build, "float32"), *batch, task.loss))
    timing.table(["model", "seconds in fit", "in evaluate", "alarm"], rows)


def _cost(examples: int) -> list[str]:
    """Checks and steps take turns, so that both meet the same load."""
    build = functools.partial(workloads.transformer, False, blocks=12)
    model, whole = workloads.compiled(build, "autocast")
    batch = tuple(part[:examples] for part in whole)
    with warnings.catch_warnings(action="error", category=UserWarning):
        first = _seconds_of_check(model, guards.TRAIN, batch)
        step = workloads.Stepper.of(model, batch).warm_up()
        checks, steps = [], []
        for _ in range(5):
            checks.append(_seconds_of_check(model, guards.TRAIN, batch))
            start = time.perf_counter()
            model.train_function(iter([batch]))
            steps.append(time.perf_counter() - start)
    step.check()
    later, one = statistics.median(checks), statistics.median(steps)
    return [str(examples), f"{first:.1f}", f"{later:.2f}", f"{one:.3f}", f"{later / one:.1f}"]


def cost() -> None:
    """Of a transformer with 12 blocks, on texts of 64 tokens."""
    header = ["texts", "first check, s", "later check, s", "step, s", "steps per check"]
    timing.table(header, [_cost(examples) for examples in (16, 1)])


def _peak_bytes(check: bool) -> int:
    model = tf_mixed.autocast(Llama(128, 2, WORDS), check=check)
    model.compile("adam", models.CLASSIFY["loss"], jit_compile=True)
    x, y = np.random.default_rng(0).integers(0, WORDS, (2, 1, TOKENS), dtype="int32")
    model.fit(x, y, epochs=3, verbose=0)
    model.fit(x, y, verbose=0)  # this check finds the step's memory taken
    # `getrusage` would count the memory of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def memory() -> None:
    """The peak of a whole process that trains on one long text, which the check cannot cut."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        without, checked = pool.map(_peak_bytes, (False, True))
    row = [f"{size / 1e6:.0f}" for size in (TOKENS * WORDS * 4, without, checked)]
    header = ["logits, MB", "peak with check=False", "with the check", "ratio"]
    timing.table(header, [[*row, f"{checked / without:.2f}"]])
