"""Keras saves a kernel with its adapters merged into it, and loads the adapters as zeros.

Training cannot go on from there, and a quantized kernel loses what was merged. So we keep both.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, final

import keras
import tensorflow as tf

from tf_mixed.compat import keras_layers
from tf_mixed.fit import hooks


def alpha_of(layer: keras.Layer) -> float | None:
    own = vars(layer)
    return float(own.get("lora_alpha") or own["lora_rank"]) if own.get("lora_enabled") else None


def weights_of(layer: keras.Layer) -> dict[str, keras.Variable]:
    weights = keras_layers.own_weights(layer) if alpha_of(layer) else []
    return {str(position): weight for position, weight in enumerate(weights)}


def restore(layer: keras.Layer, alpha: float | None, saved: Mapping[str, Any]) -> None:
    """A layer without adapters, or with others, keeps the merged kernel that Keras has loaded."""
    weights = weights_of(layer)
    if alpha == alpha_of(layer) and _forms(weights) == _forms(saved):
        for name, weight in weights.items():
            weight.assign(saved[name])


def _forms(arrays: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    return {name: (*array.shape, "int" in str(array.dtype)) for name, array in arrays.items()}


@final
class _Reviver(hooks.OneRunCallback):
    """Two factors that are both zero have no gradient, so the first is drawn anew."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        super().__init__()
        self._layers = layers

    def on_train_begin(self, logs: Any = None) -> None:
        own = ([w for w in keras_layers.own_weights(x) if "lora_" in w.name] for x in self._layers)
        dead = [pair[0] for pair in own if pair and not any(map(tf.math.count_nonzero, pair))]
        for factor in dead:
            factor.assign(keras.initializers.HeUniform()(factor.shape))
        if dead:
            warnings.warn(
                f"Keras has merged {len(dead)} LoRA adapters into the weights, so new ones start "
                "from there. To resume exactly, call `autocast` or create tf_mixed's optimizer "
                "before you save and load.",
                stacklevel=2,
            )


def add_to_fit(model: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
    """It comes last, after any that loads a backup."""
    if layers := [x for x in keras_layers.all_layers(model) if alpha_of(x) and x.trainable]:
        callbacks.callbacks.append(_Reviver(layers))
