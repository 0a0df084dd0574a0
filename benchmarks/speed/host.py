"""What the host does for each step and each request, on a model that is too small to matter."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_mixed
from benchmarks.common import timing
from benchmarks.zoo import workloads

_STEPS = 500


def _fitter(method: str, xla: bool, has_callbacks: bool = False, **how: Any) -> Callable[[], float]:
    """It returns the CPU seconds of a step in `fit`."""
    model, batch = workloads.compiled(lambda: workloads.chain(2), method, jit_compile=xla)
    if how:
        tf_mixed.autocast(model, **how)
    data = tf.data.Dataset.from_tensors(batch).repeat(_STEPS)
    callbacks = [tf_mixed.LossScaleMonitor(), tf_mixed.OverflowGuard()] if has_callbacks else []

    def fit() -> float:
        marks = []
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, **__: marks.append(time.process_time())
        )
        model.fit(data, epochs=2, shuffle=False, callbacks=[*callbacks, note], verbose=0)
        return (marks[1] - marks[0]) / _STEPS

    for _ in range(5):  # until the checks against float32 have become rare
        fit()
    return fit


def steps() -> None:
    for xla in (True, False):
        fitters = {
            "plain Keras": _fitter("float32", xla),
            "stock": _fitter("stock", xla),
            "the wrapper": _fitter("per-layer", xla),
            "the wrapper, both callbacks": _fitter("per-layer", xla, True),
            "autocast": _fitter("autocast", xla),
            "autocast, the wrapper": _fitter("autocast-wrapped", xla),
            "autocast, both callbacks": _fitter("autocast", xla, True),
            "autocast, no product in float16": _fitter("autocast", xla, products="gpu"),
        }
        rounds = [[fit() for fit in fitters.values()] for _ in range(9)]
        times = dict(zip(fitters, np.transpose(rounds), strict=True))
        timing.show(f"a step, {'XLA' if xla else 'no XLA'}", times, "plain Keras")


def serving() -> None:
    """The slowest of two requests for each of 30 new sizes, without XLA."""
    rows = []
    for method in ("float32", "autocast"):
        build = functools.partial(workloads.dense_blocks, 2, 1024)
        model, _ = workloads.compiled(build, method, jit_compile=False)
        seconds = []
        for size in np.repeat([128, 64, 96, *range(65, 95)], 2):
            request, start = np.ones((size, 1024), "float32"), time.process_time()
            model.predict_on_batch(request + np.random.default_rng(size).normal(size=request.shape))
            seconds.append(time.process_time() - start)
        rows.append([method, *(f"{1e3 * f(seconds[6:]):.1f}" for f in (np.median, max))])
    timing.table(["a request of a new size", "median ms", "slowest ms"], rows)
