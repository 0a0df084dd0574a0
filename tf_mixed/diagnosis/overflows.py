"""Finds the layers that overflow unless they compute in float32."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import floats, internals
from tf_mixed.diagnosis import probe, statistics


class _Call(NamedTuple):
    layer: keras.Layer
    largest_input: float
    largest_output: float


def units(model: keras.Model) -> dict[keras.Layer, keras.Layer]:
    """The layer whose policy each layer follows.

    The parts of a Keras layer such as attention are saved with one policy, so they go together.
    """
    unit = {layer: layer for layer in internals.all_layers(model)}
    for layer in reversed(list(unit)):
        if type(layer).__module__.startswith("keras.src.layers"):
            unit.update(dict.fromkeys(internals.all_layers(layer), layer))
    return unit


def layers_to_keep(
    model: keras.Model,
    inputs: Sequence[Any],
    half: Mapping[keras.Layer, str],
    modes: Sequence[bool] = (False, True),
) -> list[keras.Layer]:
    """Those of the layers in `half` that must stay in float32, in the order of their calls.

    `modes` holds the values of `training` to try.
    """
    unit = units(model)
    kept: dict[keras.Layer, None] = {}

    def keep(layer: keras.Layer) -> bool:
        is_new = layer in half and layer is not model and unit[layer] not in kept
        if is_new:
            kept[unit[layer]] = None
        return is_new

    for x, training in ((x, training) for x in inputs for training in modes):
        with probe.in_float32(model):
            exact = _calls(model, x, training)
        for call in exact:
            if floats.FLOAT16_MAX < max(call[1:]) < math.inf:
                keep(call.layer)
        # An overflow inside a layer, or in an op between two, shows only in float16 itself.
        while True:
            trial = {x: name for x, name in half.items() if unit[x] not in kept and x is not model}
            with probe.in_float32(model), probe.policies(without_containers(trial)):
                suspects = _suspects(_calls(model, x, training), exact)
            if not any(keep(layer) for layer in suspects):
                break
    order = [unit[call.layer] for call in exact]
    return sorted(kept, key=lambda layer: order.index(layer) if layer in order else len(order))


def without_containers(policies: Mapping[keras.Layer, str]) -> dict[keras.Layer, str]:
    """A container in float16 would narrow its inputs before its first layer sees them."""
    return {layer: name for layer, name in policies.items() if not probe.is_container(layer)}


def _calls(model: keras.Model, x: Any, training: bool) -> list[_Call]:
    def largest(tensors: list[tf.Tensor]) -> float:
        return max((float(statistics.magnitude_range(t)[1]) for t in tensors), default=0.0)

    calls = []
    with probe.watching(model, lambda x, i, o: calls.append(_Call(x, largest(i), largest(o)))):
        outputs = model(x, training=training)
    return [*calls, _Call(model, 0.0, largest(probe.float_tensors(outputs)))]


def _suspects(calls: list[_Call], exact: list[_Call]) -> Iterator[keras.Layer]:
    """The layer at which float16 first fails where float32 does not, then those before it."""
    for index, (call, reference) in enumerate(zip(calls, exact, strict=False)):
        if max(call[1:]) == math.inf and max(reference[1:]) < math.inf:
            yield from (earlier.layer for earlier in calls[index::-1])
            return
