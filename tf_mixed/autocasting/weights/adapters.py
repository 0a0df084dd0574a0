"""Runs a LoRA layer whose kernel is stored in 16 bits, without merging the adapter into it.

Keras computes `x @ (kernel + a @ b)`. That makes a float32 copy of the kernel in every call, and a
gradient of its size. `x @ kernel + (x @ a) @ b` needs neither, and rounds no small update away.
"""

from __future__ import annotations

import string
from typing import Any

import keras
from keras import layers, ops

from tf_mixed.autocasting.weights import storage


def equation_of(layer: keras.Layer) -> str | None:
    """That of the layer's product, if `call` can stand in for the layer's own."""
    if not isinstance(kernel_under_adapter(layer), storage.StoredVariable):
        return None
    if type(layer).call is layers.Dense.call:
        return "...a,ab->...b"
    if type(layer).call is not layers.EinsumDense.call:
        return None
    data, kernel, result = layer.equation.replace("->", ",").split(",")
    # Keras factors the kernel along its last axis, so that one must not be summed over.
    return str(layer.equation) if kernel[-1] in result and kernel[-1] not in data else None


def call(layer: keras.Layer, equation: str, inputs: Any, training: Any = None) -> Any:
    data, kernel, result = equation.replace("->", ",").split(",")
    rank = next(letter for letter in string.ascii_letters if letter not in equation)
    of_a, low = (labels.replace(kernel[-1], rank) for labels in (kernel, result))
    hidden = ops.einsum(f"{data},{of_a}->{low}", inputs, layer.lora_kernel_a)
    hidden *= layer.lora_alpha / layer.lora_rank
    update = ops.einsum(f"{low},{rank}{kernel[-1]}->{result}", hidden, layer.lora_kernel_b)
    outputs = ops.einsum(equation, inputs, kernel_under_adapter(layer)) + update
    outputs = outputs if layer.bias is None else ops.add(outputs, layer.bias)
    return outputs if layer.activation is None else layer.activation(outputs)


def kernel_under_adapter(layer: keras.Layer) -> keras.Variable | None:
    """The kernel without its adapter, if the layer has LoRA."""
    return vars(layer).get("_kernel") if vars(layer).get("lora_enabled") else None
