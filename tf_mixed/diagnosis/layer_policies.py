"""Which layers of a model compute in float32 under Keras's mixed policies, and why."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from tf_mixed import floats, scopes
from tf_mixed.compare import objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers
from tf_mixed.diagnosis import trials
from tf_mixed.diagnosis.trials import LayersToKeep, Trials

Policies = Mapping[keras.Layer, str]

# They exponentiate, sum squares, or write their weights back rounded.
_UNSAFE_CLASSES = (
    keras.layers.Softmax,
    keras.layers.UnitNormalization,
    keras.layers.SpectralNormalization,
)
_UNSAFE_ACTIVATIONS = ("exponential", "log_softmax", "softmax")


def policy_owners(model: keras.Model) -> dict[keras.Layer, keras.Layer]:
    """The layer whose policy each layer follows.

    The parts of a Keras layer such as attention are saved with one policy, so they go together.
    """
    owner = {layer: layer for layer in keras_layers.all_layers(model)}
    for layer in reversed(list(owner)):
        if keras_layers.is_keras_layer(layer):
            owner.update(dict.fromkeys(keras_layers.all_layers(layer), layer))
    return owner


def only_holds_layers(layer: keras.Layer, model: keras.Model) -> bool:
    """Whether it only holds the layers that compute, so that `to_mixed` never lets it narrow."""
    return layer is model or probe.is_container(layer)


def of_to_mixed(
    model: keras.Model, named: Iterable[keras.Layer], inputs: Sequence[Any], policy: str
) -> dict[keras.Layer, str]:
    """The layers that `to_mixed` makes narrow unless a sample speaks against it."""
    owner, layers = policy_owners(model), probe.float_layers(model)
    outputs = set(_output_layers(model, inputs))
    kept = {*named, *outputs, *keras_layers.preprocessing_layers(model)}
    kept |= {layer for layer in layers if owner[layer] is layer and _is_unsafe(layer)}
    # An embedding that also computes the logits may be part of a layer that adds to its result.
    if probe.is_container(model):
        kept |= {
            x
            for x in layers
            if not (only_holds_layers(x, model) or outputs.isdisjoint(keras_layers.child_layers(x)))
        }
    # Keras cannot add the float16 loss of such a regularizer to the others.
    kept |= {x for x in layers if x.activity_regularizer and not only_holds_layers(x, model)}
    narrow = [layer for layer in layers if not probe.is_container(layer)]
    return without(dict.fromkeys(narrow, policy), [owner.get(layer, layer) for layer in kept])


def without(half: Policies, kept: Iterable[keras.Layer]) -> dict[keras.Layer, str]:
    inside = {part for layer in kept for part in keras_layers.all_layers(layer)}
    return {layer: name for layer, name in half.items() if layer not in inside}


def reduced(model: keras.Model, half: Policies, kept: Collection[keras.Layer]) -> Policies:
    """As `without`, but a container that is kept leaves its layers narrow."""
    rest = without(half, [layer for layer in kept if not only_holds_layers(layer, model)])
    return {layer: name for layer, name in rest.items() if layer not in kept}


def narrows_inputs(model: keras.Model) -> bool:
    """Whether a subclassed model must cast its inputs. Its layers cast their own."""
    return bool(keras_layers.own_weights(model))


@contextlib.contextmanager
def _in_float16(
    model: keras.Model, half: Policies, as_copy: bool, kept: Collection[keras.Layer]
) -> Iterator[None]:
    narrows = narrows_inputs(model) if as_copy else model.autocast
    with (
        probe.in_float32(model),
        probe.policies(reduced(model, half, kept)),
        scopes.shadowed(model, "autocast", narrows),
    ):
        yield


def trials_of(
    model: keras.Model,
    half: Policies,
    objective: objectives.Objective,
    batch: Batch,
    backward: bool,
    as_copy: bool,
) -> Trials:
    in_float16 = functools.partial(_in_float16, model, half, as_copy)
    return Trials(model, objective, batch, in_float16, backward)


def find_layers_to_keep(
    model: keras.Model,
    half: Policies,
    runs: Iterable[tuple[objectives.Objective, Batch, bool]],
    as_copy: bool,
) -> list[LayersToKeep]:
    """Those of the layers in `half` that must stay in float32.

    Args:
        model: Whose layers they are.
        half: The narrow layers, with their policies.
        runs: What to try, each with whether to go backward too.
        as_copy: Whether to try the model as `to_mixed` would copy it. Then no container is kept.
    """
    holders = [layer for layer in half if only_holds_layers(layer, model)]
    owner = {x: to for x, to in policy_owners(model).items() if x in half and x not in holders}
    found: list[LayersToKeep] = []
    for objective, batch, backward in runs:
        these = trials_of(model, half, objective, batch, backward, as_copy)
        if these.fails_in_float32:
            continue
        too_large = dict.fromkeys(
            owner[point.layer]
            for point, sample in these.reference.points.items()
            if point.layer in owner and not point.backward
            if floats.FLOAT16_MAX < sample.largest < math.inf
        )
        if new := [layer for layer in too_large if layer not in trials.layers_in(found)]:
            found.append(LayersToKeep(new, these))
        allowed = owner if as_copy else owner | {frame: frame for frame in holders}
        found += trials.find_layers_to_keep(these, trials.layers_in(found), allowed)
        if found and not found[-1].layers:
            break
    return found


def _is_unsafe(layer: keras.Layer) -> bool:
    activation = activation_name(layer)
    return isinstance(layer, _UNSAFE_CLASSES) or activation in _UNSAFE_ACTIVATIONS


def _output_layers(model: keras.Layer, inputs: Sequence[Any] = ()) -> list[keras.Layer]:
    if not isinstance(model, keras.Model):
        return [model]
    if probe.is_container(model):
        found, pending = [], list(model.outputs)
        while pending:
            operation, arguments = keras_layers.producer(pending.pop())
            if isinstance(operation, keras.Layer):
                found += _output_layers(operation)
            else:
                pending += arguments
        return found
    if not probe.has_call(model):
        parts = [part for part in model.layers if isinstance(part, keras.Model)]
        return [layer for part in parts for layer in _output_layers(part)]
    inputs = inputs or _zeros_for(model)
    if not inputs:  # without a run, the last layer to be declared is the best guess
        return [x for last in model.layers[-1:] for x in _output_layers(last)]
    calls = []
    with probe.in_float32(model), probe.watching(model, lambda x, _, out: calls.append((x, out))):
        outputs = {id(tensor) for tensor in probe.float_tensors(model(inputs[0], training=False))}
    leaves = [(layer, tensors) for layer, tensors in calls if not isinstance(layer, keras.Model)]
    direct = [layer for layer, tensors in leaves if any(id(t) in outputs for t in tensors)]
    return direct or [layer for layer, _ in leaves[-1:]]


def _zeros_for(model: keras.Model) -> list[Any]:
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    is_known = len(shape) > 1 and all(isinstance(size, int) for size in shape[1:])
    return [keras.ops.zeros((1, *shape[1:]))] if is_known else []


def activation_name(layer: keras.Layer) -> str:
    return str(getattr(getattr(layer, "activation", None), "__name__", ""))
