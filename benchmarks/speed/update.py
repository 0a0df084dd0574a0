"""The check and the update alone, on ResNet-50's 214 gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_mixed
from benchmarks.common import timing
from benchmarks.zoo import workloads


def resnet_gradients() -> list[np.ndarray]:
    random = np.random.default_rng(0)
    weights = keras.applications.ResNet50(weights=None).trainable_weights
    return [random.standard_normal(tuple(w.shape), dtype="float32") for w in weights]


def _keras_update(method: str, arrays: list[np.ndarray], xla: bool) -> workloads.Stepper:
    variables = [keras.Variable(np.zeros_like(array)) for array in arrays]
    optimizer = workloads.WRAPPERS[method](keras.optimizers.Adam())
    optimizer.build(variables)
    optimizer.scale_loss(1.0)
    gradients = [tf.constant(array) for array in arrays]
    step = tf.function(lambda g: optimizer.apply(g, variables), jit_compile=xla, autograph=False)
    return workloads.Stepper(lambda: step(gradients), optimizer).warm_up()


def _torch_updates(arrays: list[np.ndarray]) -> dict[str, Callable[[], Any]]:
    import torch

    def contender(scaled: bool) -> Callable[[], Any]:
        parameters = [torch.nn.Parameter(torch.zeros(array.shape)) for array in arrays]
        for parameter, array in zip(parameters, arrays, strict=True):
            parameter.grad = torch.tensor(array)
        adam = torch.optim.Adam(parameters, fused=True)
        # It unscales in place, so any other scale would wear the gradients down to denormals.
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled=scaled)
        scaler.scale(torch.ones(()))

        def step() -> None:
            scaler.step(adam)
            scaler.update()
            if scaler.get_scale() != 1:
                raise RuntimeError("PyTorch skipped a step.")

        step()
        return step

    return {"PyTorch, bare": contender(False), "PyTorch, GradScaler": contender(True)}


def update() -> None:
    arrays = resnet_gradients()
    steppers = {
        "bare Adam, XLA": _keras_update("float32", arrays, True),
        **{
            f"{method}, {mode}": _keras_update(method, arrays, mode == "XLA")
            for mode in ("XLA", "graph")
            for method in ("stock", "dynamic")
        },
    }
    times = timing.interleaved({**steppers, **_torch_updates(arrays)}, rounds=31)
    for stepper in steppers.values():
        stepper.check()
    baselines = ("bare Adam, XLA", "stock, XLA", "stock, graph", "PyTorch, GradScaler")
    timing.show("check, unscale and Adam", times, *baselines)


def check() -> None:
    arrays = resnet_gradients()
    tensors, flat = [tf.constant(a) for a in arrays], np.concatenate([a.ravel() for a in arrays])
    stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()).check_finite

    def compiled(function: Callable[[Any], tf.Tensor], argument: Any) -> Callable[[], Any]:
        concrete = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(
            argument
        )
        concrete(argument)
        return lambda: concrete(argument).numpy()

    contenders = {
        "stock": compiled(stock, tensors),
        "all_finite": compiled(tf_mixed.all_finite, tensors),
        # The fastest plain read of the same bytes that could be found: the memory bandwidth.
        "one flat read": compiled(tf.reduce_max, tf.constant(flat)),
    }
    times = timing.interleaved(contenders, rounds=101)
    speeds = {name: f"{flat.nbytes / np.median(t) / 1e9:.1f}" for name, t in times.items()}
    timing.show("finite check under XLA", times, "stock", "one flat read", **{"GB/s": speeds})
