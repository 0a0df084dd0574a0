"""`autocast`'s comparison with float32: whether it raises false alarms, and what it costs."""

from __future__ import annotations

import functools
import time
import warnings
from typing import Any
from unittest import mock

import keras
import numpy as np

import tf_mixed
from benchmarks.common import measuring, timing
from benchmarks.quality import pretrained
from benchmarks.zoo import architectures, models, workloads
from tf_mixed.autocasting.check import product_check, schedule
from tf_mixed.compare import batches, objectives

STEPS = 2000


def _alarm(name: str, model: keras.Model, x: Any, y: Any, loss: Any) -> list[str]:
    """The check that `fit` would make at its first step."""
    tf_mixed.autocast(model).compile("sgd", loss)
    batch, start = batches.checked(model, batches.Batch(x, y)), time.perf_counter()
    outcomes = product_check.Checker(model).check(objectives.of_training(model), batch, True, True)
    seconds = time.perf_counter() - start
    return [name, f"{seconds:.1f}", product_check.message(model, outcomes) if outcomes else "none"]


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
    timing.table(["model", "seconds", "alarm"], rows)


def cost(*names: str) -> None:
    """The checks are timed within the run. Two runs would differ by more than they take."""
    rows = []
    for name in names or ("transformer",):
        build = functools.partial(workloads.MODELS[name], False)
        model, batch = workloads.compiled(build, "autocast")
        random = np.random.default_rng(0)
        data = ((batch[0], random.permutation(batch[1])) for _ in range(STEPS))
        seconds, check = [], schedule.Schedule.check_if_due

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            check(*arguments)  # noqa: B023
            seconds.append(time.perf_counter() - start)  # noqa: B023

        start = time.perf_counter()
        with (
            mock.patch.object(schedule.Schedule, "check_if_due", timed),
            warnings.catch_warnings(action="error", category=UserWarning),
        ):
            model.fit(data, steps_per_epoch=STEPS, shuffle=False, verbose=0)
        rest = time.perf_counter() - start - sum(seconds)
        rows.append([name, f"{rest:.0f}", str(len(seconds)), f"{sum(seconds) / rest:.1%}"])
    timing.table([f"{STEPS} steps", "seconds without checks", "checks", "added"], rows)
