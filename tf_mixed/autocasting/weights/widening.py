"""Turns a model under Keras's `"float16"` or `"bfloat16"` policy into one that computes in float32.

Its weights stay as they are, in the care of `storage.py`. All else that holds the old type gets the
new one: policies, casts and inputs of functional models, and tensors that a layer has cached.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import transactions
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import keras_layers, keras_models
from tf_mixed.errors import UserError


def narrow_layers(model: keras.Layer) -> list[keras.Layer]:
    """Those whose policy has 16-bit weights."""
    return [x for x in keras_layers.all_layers(model) if x.variable_dtype in storage.DTYPES]


def widen(model: keras.Layer) -> None:
    if not (layers := narrow_layers(model)):
        return
    _check(model)
    for layer in layers:
        keras_layers.set_own_policy(layer, keras_layers.policy_like(layer, "float32"))
        own = [
            weight for weight in keras_layers.own_weights(layer) if weight.dtype in storage.DTYPES
        ]
        for weight in own:
            storage.store(weight)
        if own:  # in 16 bits, the scales of a quantized kernel could overflow
            quantize = functools.partial(_in_float32, layer, layer.quantize)
            transactions.assign(vars(layer), "quantize", quantize)
    for attributes in attributes_with_dtypes(model):
        for name, value in attributes.items():
            if "dtype" in name and isinstance(value, str) and value in storage.DTYPES:
                transactions.assign(attributes, name, "float32")
            elif isinstance(value, tf.Tensor) and value.dtype.name in storage.DTYPES:
                transactions.assign(attributes, name, tf.cast(value, tf.float32))


def _in_float32(layer: keras.Layer, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with storage.read_as_float32(layer):
        return method(*args, **kwargs)


def _check(model: keras.Layer) -> None:
    if (floatx := keras.config.floatx()) != "float32":
        raise UserError(
            f"Keras's `floatx` is {floatx!r}, so losses and optimizers would compute in that type. "
            'Leave it at "float32", and give the 16-bit type to the model, as its `dtype`.'
        )
    if not model.built:
        raise UserError(
            "A model with 16-bit weights must be built first. Call it once, or pass a `sample`."
        )
    optimizers = keras_models.optimizers_of(model)
    if any(v.dtype in storage.DTYPES for optimizer in optimizers for v in optimizer.variables):
        raise UserError(
            "The model's optimizer has its state in 16 bits already. Compile the model with a new "
            "optimizer first, or load it with `compile=False`."
        )


def attributes_with_dtypes(model: keras.Layer) -> list[dict[str, Any]]:
    """Those of its layers, and of the ops and symbolic tensors of its functional models."""
    items: dict[int, Any] = {id(layer): layer for layer in keras_layers.all_layers(model)}
    for graph in [x for x in items.values() if isinstance(x, keras.Function)]:
        for node in (node for nodes in graph._nodes_by_depth.values() for node in nodes):  # noqa: SLF001
            items |= {id(item): item for item in (node.operation, *node.outputs)}
    ops = [x for x in items.values() if not isinstance(x, keras.Layer | keras.KerasTensor)]
    configs = [op._auto_config.config for op in ops if hasattr(op._auto_config, "config")]  # noqa: SLF001
    return [*(item.__dict__ for item in items.values()), *configs]
