"""What a user of `autocast` waits for: all of `fit` up to the end of its first step.

Each run gets a process of its own. The time is CPU time, and the memory is what the peak has grown.
"""

from __future__ import annotations

import functools
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import tf_mixed
from benchmarks.common import timing
from benchmarks.zoo import generative, workloads

Setup = Callable[[str], tuple[keras.Model, Any]]  # from a method to a compiled model and its data


def _residual(depth: int, xla: bool, method: str) -> tuple[keras.Model, Any]:
    return workloads.compiled(lambda: workloads.dense_blocks(depth), method, jit_compile=xla)


def _llama(method: str) -> tuple[keras.Model, Any]:
    return workloads.compiled(lambda: workloads.gated(False), method)


def _wgan(method: str) -> tuple[keras.Model, Any]:
    keras.utils.set_random_seed(0)
    model = generative.WGAN(keras.optimizers.Adam)
    x = np.random.default_rng(0).uniform(size=(8, *generative.SHAPE)).astype("float32")
    return tf_mixed.autocast(model) if method == "autocast" else model, [x]


def _used() -> np.ndarray:
    return np.array([time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3])


def cost(setup: Setup, method: str) -> np.ndarray:
    """Seconds and MB."""
    model, batch = setup(method)
    marks = [_used()]
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: marks.append(_used()))
    model.fit(*batch, batch_size=len(batch[0]), callbacks=[note], verbose=0)
    return np.array(marks[1] - marks[0])


def _isolated(setup: Setup, method: str) -> np.ndarray:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(cost, (setup, method))


def _compare(cases: dict[str, tuple[Setup, str]], rounds: int) -> None:
    """Each case has the method that `autocast` is compared with."""
    rows = []
    for name, (setup, baseline) in cases.items():
        found = [[_isolated(setup, m) for m in (baseline, "autocast")] for _ in range(rounds)]
        theirs, ours = np.median(found, axis=0)
        cells = [
            (f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}") for a, b in zip(theirs, ours, strict=True)
        ]
        rows.append([name, baseline, *cells[0], *cells[1]])
    title = f"first step, median of {rounds}"
    timing.table([title, "beside", "its s", "our s", "ratio", "its MB", "our MB", "ratio"], rows)


def small_models() -> None:
    cases = {
        "12 residual layers, XLA": (functools.partial(_residual, 12, True), "stock"),
        "12 residual layers, no XLA": (functools.partial(_residual, 12, False), "stock"),
        "a tiny Llama, XLA": (_llama, "stock"),
        "a small WGAN, no XLA": (_wgan, "float32"),
    }
    _compare(cases, rounds=3)


def deep_models() -> None:
    setups = {depth: functools.partial(_residual, depth, True) for depth in (20, 120, 200)}
    _compare({f"{n} residual layers, XLA": (setup, "stock") for n, setup in setups.items()}, 1)
