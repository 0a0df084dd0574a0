"""The choices of `--precision`: a policy, and the wrapper that goes with it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras

import tf_mixed

CHOICES: dict[str, tuple[str, Callable[[keras.Optimizer], keras.Optimizer]]] = {
    "per-layer": ("mixed_float16", tf_mixed.AdaptiveLossScaleOptimizer),
    "dynamic": ("mixed_float16", tf_mixed.DynamicLossScaleOptimizer),
    # A scale of 1 changes no number, and a bad step is still skipped.
    "float32": ("float32", functools.partial(tf_mixed.FixedLossScaleOptimizer, scale=1)),
}


def use(name: str) -> Callable[[keras.Optimizer], keras.Optimizer]:
    """Sets the global policy, and returns what wraps the optimizer."""
    policy, wrap = CHOICES[name]
    keras.mixed_precision.set_global_policy(policy)
    return wrap
