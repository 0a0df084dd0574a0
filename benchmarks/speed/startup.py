"""Time to the first step, tracing and peak memory. Each run gets a process of its own."""

from __future__ import annotations

import functools
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_mixed
from benchmarks.common import timing
from benchmarks.zoo import generative, workloads


def _isolated(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    """The seconds that `function` reports, and its process's peak memory in GB."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_memory, (function, *arguments))


def _with_memory(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _timed(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _first_step(method: str, xla: bool = True) -> float:
    build = functools.partial(workloads.resnet50, False)
    model, batch = workloads.compiled(build, method, jit_compile=xla)
    stepper = workloads.Stepper.of(model, batch)
    seconds = _timed(stepper)
    stepper.warm_up()
    return seconds


def _first_custom_step(name: str, method: str) -> float:
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = generative.MODELS[name](lambda: workloads.WRAPPERS[method](keras.optimizers.Adam()))
    callbacks = [] if method == "stock" else [tf_mixed.LossScaleMonitor(), tf_mixed.OverflowGuard()]
    x = np.random.default_rng(0).uniform(size=(8, *generative.SHAPE)).astype("float32")
    return _timed(lambda: model.fit(x, verbose=0, callbacks=callbacks))


def _trace(depth: int, method: str) -> float:
    model, batch = workloads.compiled(lambda: workloads.chain(depth), method)
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    start = time.process_time()
    step.get_concrete_function(batch)
    return time.process_time() - start


def _diagnose(depth: int | None) -> float:
    build = (lambda: workloads.chain(depth)) if depth else lambda: workloads.resnet50(False)
    model, batch = workloads.compiled(build, "stock")
    return _timed(lambda: tf_mixed.diagnose(model, *batch))


def _show(title: str, results: dict[str, tuple[float, float]]) -> None:
    seconds, memory = next(iter(results.values()))
    rows = [
        [name, f"{s:.1f}", f"{s / seconds:.2f}", f"{m:.2f}", f"{m / memory:.2f}"]
        for name, (s, m) in results.items()
    ]
    timing.table([title, "seconds", "ratio", "peak GB", "ratio"], rows)


def first_step() -> None:
    methods = ("stock", "dynamic", "per-layer")
    _show("first step of ResNet-50", {method: _isolated(_first_step, method) for method in methods})


def custom_steps() -> None:
    """Without XLA, and for tf_mixed with both callbacks."""
    for name in generative.MODELS:
        methods = ("stock", "dynamic", "per-layer")
        rounds = [[_isolated(_first_custom_step, name, m) for m in methods] for _ in range(3)]
        medians = map(tuple, np.median(rounds, axis=0))
        _show(f"first step of a {name}, median of 3", dict(zip(methods, medians, strict=True)))


def tracing() -> None:
    _show("tracing", {f"{n} layers": _isolated(_trace, n, "per-layer") for n in (100, 1000)})


def diagnosis() -> None:
    _show("diagnose", {f"{depth} layers": _isolated(_diagnose, depth) for depth in (50, 500)})
    training = _isolated(_first_step, "stock", False)
    _show(
        "ResNet-50", {"a training step, no XLA": training, "diagnose": _isolated(_diagnose, None)}
    )
