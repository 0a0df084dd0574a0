"""Finds a model's fused and sparse products, which `autocast` cannot scale and never intercepts.

Only the summary lists them, and the products of layers outside `autocast`. So they are read from a
graph, which is traced when it is asked for.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, keras_models, tf_traces
from tf_mixed.graph import walk
from tf_mixed.graph.call import Call
from tf_mixed.graph.op_types import OPAQUE_PRODUCTS, PRODUCTS

_SCOPE = "tf_mixed_layer_"  # and then the id of the layer
_IS_TRACING = contextvars.ContextVar("traces_for_summary", default=False)
_PLAIN = (int, float, str, type(None), np.ndarray, np.generic, keras.Variable, tf.Variable)
_OBJECT = object()  # stands for any other argument, such as a cache that a second call would change
_CONTAINERS = (list, dict, set)

Found = list[tuple[str, list[tf.Tensor]]]  # the op and the operands of each product


def attributed_to(layer: keras.Layer) -> contextlib.AbstractContextManager[object]:
    """Goes around the call of each layer."""
    return tf.name_scope(f"{_SCOPE}{id(layer)}") if _IS_TRACING.get() else contextlib.nullcontext()


@final
class ModelCall:
    """What it takes to trace one call of a model again. It holds no tensor of that call."""

    def __init__(self, model: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._model = weakref.ref(model)
        self._arguments = keras.tree.map_structure(_description, (args, kwargs))

    def products(self, others: Sequence[keras.Layer] = ()) -> dict[int, Found]:
        """By the id of their layer. Of the `others`, which have no mark, it gives all products."""
        found = collections.defaultdict[int, Found](list)
        if (model := self._model()) is not None:
            arguments = keras.tree.flatten(self._arguments)
            if any(x is _OBJECT for x in arguments):
                raise TypeError("An argument is neither a tensor nor a plain value.")
            specs = [x for x in arguments if isinstance(x, tf.TypeSpec)]
            with _without_effects(model), modes.suspended(), tf_traces.traced_as(_SCOPE):
                for layer in (layer for layer in others if layer.built):
                    name = keras_layers.method_that_runs(layer)
                    vars(layer)[name] = functools.partial(_attributed, layer, getattr(layer, name))
                function = tf.function(functools.partial(self._call, model))
                graph = function.get_concrete_function(specs).graph
            _collect(graph, id(model), set(map(id, others)), found)
        return found

    def _call(self, model: keras.Layer, tensors: list[Any]) -> None:
        remaining = iter(tensors)
        args, kwargs = keras.tree.map_structure(
            lambda x: next(remaining) if isinstance(x, tf.TypeSpec) else x, self._arguments
        )
        getattr(model, keras_layers.method_that_runs(model))(*args, **kwargs)


def products_of_others(
    model: keras.Layer, others: Sequence[keras.Layer], is_training: bool
) -> dict[int, Found]:
    """Those of its layers that have no mark, on inputs such as it was built for."""
    if inputs := keras_models.symbolic_inputs(model):
        given = keras_models.input_structure(model)  # a sequential model has none
        inputs = inputs if given is None else [given]
    else:
        config = model.get_build_config() or {}
        shapes = config.get("shapes_dict", config)
        inputs = list(keras.tree.map_shape_structure(keras.KerasTensor, shapes).values())
    takes_mode = "training" in inspect.signature(model.call).parameters
    found = ModelCall(model, inputs, {"training": is_training} if takes_mode else {}).products(
        others
    )
    return {id(layer): found[id(layer)] for layer in others}


def _attributed(layer: keras.Layer, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    with attributed_to(layer):
        return method(*args, **kwargs)


def _description(value: Any) -> Any:
    if isinstance(value, keras.KerasTensor):
        return tf.TensorSpec(value.shape, value.dtype)
    if isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor):
        return tf.type_spec_from_value(value)
    return value if isinstance(value, _PLAIN) else _OBJECT


@contextlib.contextmanager
def _without_effects(model: keras.Layer) -> Iterator[None]:
    """The trace gets copies of the layers' attributes, such as their losses, to change."""
    layers = [layer for layer in keras_layers.all_layers(model) if layer.built]
    before = [(vars(layer), dict(vars(layer))) for layer in layers]
    try:
        for attributes, own in before:
            attributes.update({k: x.copy() for k, x in own.items() if isinstance(x, _CONTAINERS)})
        with keras.StatelessScope(collect_losses=True), scopes.assigned(_IS_TRACING, True):
            yield
    finally:
        for attributes, own in before:
            attributes.update(own)
            for name in attributes.keys() - own.keys():
                del attributes[name]


def _collect(graph: tf.Graph, owner: int, others: set[int], found: dict[int, Found]) -> None:
    for op in graph.get_operations():
        layer = int([owner, *re.findall(rf"{_SCOPE}(\d+)", op.name)][-1])
        is_forward = "gradient_tape" not in op.name
        if is_forward and layer in others and op.type in PRODUCTS and len(op.inputs) > 1:
            found[layer].append((op.type, Call.of(op).operands))
        if is_forward and op.type in OPAQUE_PRODUCTS:
            inputs = dict(zip((x.name for x in op.op_def.input_arg), op.inputs, strict=False))
            found[layer].append((op.type, [inputs[name] for name in OPAQUE_PRODUCTS[op.type]]))
        for body in walk.bodies(op):
            _collect(body, layer, others, found)
