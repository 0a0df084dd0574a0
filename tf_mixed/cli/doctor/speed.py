"""Times the first step and later ones in each format on the device, and says which to use."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple, final

import keras
import numpy as np

from tf_mixed import finite
from tf_mixed.autocasting.api import autocast
from tf_mixed.cli.doctor import training
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer

_WORTH_A_CHANGE = 1.1
_ROUNDS, _STEPS = 9, 5


class _Model(NamedTuple):
    block: str  # in `training.MODELS`
    on_cpu: tuple[tuple[int, ...], int]  # the shape of a batch, and the number of blocks
    on_gpu: tuple[tuple[int, ...], int]


MODELS = {
    "transformer": _Model("attention", ((8, 32, 64), 1), ((32, 256, 1024), 2)),
    "convnet": _Model("convolutional", ((8, 32, 16), 1), ((64, 2048, 256), 3)),
}
# The policy, and what wraps the optimizer.
_WAYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "float32": ("float32", lambda inner: inner),
    "stock float16": ("mixed_float16", keras.optimizers.LossScaleOptimizer),
    "bfloat16": ("mixed_bfloat16", lambda inner: inner),
    "wrapper": ("mixed_float16", AdaptiveLossScaleOptimizer),
    "autocast": ("float32", lambda inner: inner),
}


def _stepper(kind: _Model, way: str, compiled: bool) -> tuple[Callable[[], None], float]:
    """Also the seconds of the first step, with its compilation and any check against float32."""
    (policy, wrap), size = _WAYS[way], kind.on_cpu if finite.on_cpu() else kind.on_gpu
    model, batch = training.built(kind.block, policy, compiled, *size)
    if way == "autocast":
        autocast(model)
    optimizer = wrap(keras.optimizers.SGD(1e-4))
    model.compile(optimizer, "mse", jit_compile=compiled, auto_scale_loss=False)
    start = time.perf_counter()
    model.train_on_batch(*batch)
    first = time.perf_counter() - start

    def steps() -> None:
        for _ in range(_STEPS):
            model.train_function(iter([batch]))
        optimizer.iterations.numpy()  # waits for the device

    for _ in range(4):  # until the scales have settled
        steps()
    return steps, first


@final
class Timings:
    def __init__(self) -> None:
        self.seconds: dict[str, dict[str, float]] = {}  # by model and mode, and then by way

    def measure(self, model: str, compiled: bool) -> str:
        steppers = {way: _stepper(MODELS[model], way, compiled) for way in _WAYS}
        times: dict[str, list[float]] = {way: [] for way in steppers}
        for _ in range(_ROUNDS):
            for way, (steps, _) in steppers.items():
                start = time.perf_counter()
                steps()
                times[way].append((time.perf_counter() - start) / _STEPS)
        medians = {way: float(np.median(found)) for way, found in times.items()}
        self.seconds[f"a {model} {'with' if compiled else 'without'} XLA"] = medians
        later = ", ".join(f"{way} {1e3 * seconds:.1f}" for way, seconds in medians.items())
        first = ", ".join(f"{way} {seconds:.1f}" for way, (_, seconds) in steppers.items())
        return f"In ms: {later}. The first step, in seconds: {first}."

    def advice(self) -> str:
        cases: dict[str, list[str]] = {}
        for case, seconds in self.seconds.items():
            cases.setdefault(choice(seconds), []).append(case)
        return " ".join(f"For {', and '.join(names)}, {text}" for text, names in cases.items())


def choice(seconds: dict[str, float]) -> str:
    """`autocast` is the safest, and so wins a tie."""
    wrapper, brain, cast = (
        seconds["float32"] / seconds[way] for way in ("wrapper", "bfloat16", "autocast")
    )
    if max(wrapper, brain, cast) < _WORTH_A_CHANGE:
        return "use float32: at this size, 16 bits gain no time."
    if brain > _WORTH_A_CHANGE * max(wrapper, cast):
        return (
            f"use bfloat16, at {brain:.1f} times float32's speed, unless your model needs the "
            "eight times finer steps of float16."
        )
    if wrapper <= _WORTH_A_CHANGE * cast:
        return f"use `autocast`, at {cast:.1f} times float32's speed."
    return (
        f"use float16 with tf_mixed's optimizer, at {wrapper:.1f} times float32's speed. If your "
        f"model needs float32's range, `autocast` runs at {cast:.1f} times."
    )
