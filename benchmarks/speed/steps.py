"""Whole training steps under XLA, and what the callbacks add to them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras

import tf_mixed
from benchmarks.common import timing
from benchmarks.zoo import workloads


def whole_steps(*names: str) -> None:
    for name in names or ("convnet", "residual", "transformer", "frozen"):
        build = functools.partial(workloads.MODELS[name], False)
        steppers = {
            method: workloads.Stepper.of(*workloads.compiled(build, method)).warm_up()
            for method in ("stock", "dynamic", "per-layer")
        }
        times = timing.interleaved(steppers, rounds=15 if name == "resnet50" else 41)
        for stepper in steppers.values():
            stepper.check()
        timing.show(name, times, "stock")
        keras.backend.clear_session()


def callbacks() -> None:
    def contender(*kinds: Callable[[], keras.callbacks.Callback]) -> workloads.Stepper:
        model, batch = workloads.compiled(lambda: workloads.convnet(False), "per-layer")
        stepper = workloads.Stepper.of(model, batch)
        keras.callbacks.CallbackList([kind() for kind in kinds], True, model=model).on_train_begin()
        return stepper.warm_up()

    steppers = {
        "none": contender(),
        "LossScaleMonitor": contender(tf_mixed.LossScaleMonitor),
        "OverflowGuard": contender(tf_mixed.OverflowGuard),
    }
    times = timing.interleaved(steppers, rounds=101)
    for stepper in steppers.values():
        stepper.check()
    timing.show("callbacks on the convnet", times, "none")
