"""Runs a model while watching every layer, and leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import internals, step_hooks

Observer = Callable[[keras.Layer, list[tf.Tensor], list[tf.Tensor]], None]


def is_container(layer: keras.Layer) -> bool:
    """Whether `layer` only connects other layers."""
    return isinstance(layer, keras.Sequential | keras.Function)


def layer_paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """Each layer inside `model`, with a name that shows where it is nested."""
    paths: dict[keras.Layer, str] = {}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in internals.child_layers(parent):
            if layer not in paths:
                paths[layer] = prefix + layer.name
                visit(layer, f"{paths[layer]}/")

    visit(model, "")
    return paths


def float_tensors(structure: Any) -> list[tf.Tensor]:
    items = keras.tree.flatten(structure)
    return [item for item in items if isinstance(item, tf.Tensor) and item.dtype.is_floating]


@contextlib.contextmanager
def watching(model: keras.Model, observe: Observer) -> Iterator[None]:
    """Calls `observe(layer, inputs, outputs)` after each layer, and discards changes of state.

    Dropout and other noise are off, since their draws depend on the float format.
    """
    graph = internals.current_graph()

    def watched(layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training") and hasattr(layer, "seed_generator"):
                kwargs["training"] = False
            outputs = call(*args, **kwargs)
            # Tensors in the body of a loop, such as a recurrent cell's, are out of reach.
            if internals.current_graph() is graph and not is_container(layer):
                observe(layer, float_tensors((args, kwargs)), float_tensors(outputs))
            return outputs

        return wrapper

    with contextlib.ExitStack() as stack:
        for layer in layer_paths(model):
            stack.enter_context(step_hooks.shadowed(layer, "call", watched(layer)))
        stack.enter_context(keras.StatelessScope(collect_losses=True))
        yield


@contextlib.contextmanager
def policies(wanted: Mapping[keras.Layer, str]) -> Iterator[None]:
    """Changes the dtype policies of layers for a while."""
    original = {layer: layer.dtype_policy for layer in wanted}
    try:
        for layer, name in wanted.items():
            layer.dtype_policy = name
        yield
    finally:
        for layer, policy in original.items():
            layer.dtype_policy = policy


def float_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers, `model` among them, whose policy is float32 or a mixed one."""
    names = ("float32", "mixed_float16", "mixed_bfloat16")
    layers = [x for x in internals.all_layers(model) if not isinstance(x, keras.layers.InputLayer)]
    return [layer for layer in layers if layer.dtype_policy.name in names]


@contextlib.contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    # A nested model that was built on float16 tensors would go on rounding its inputs to that.
    nested = [x for x in layer_paths(model) if is_container(x) and x.built]
    tensors = [tensor for x in nested for tensor in getattr(x, "inputs", ())]
    inputs = [*tensors, *(internals.producer(tensor)[0] for tensor in tensors)]
    narrow = [item for item in inputs if item.dtype in ("float16", "bfloat16")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(policies(dict.fromkeys(float_layers(model), "float32")))
        for item in narrow:
            stack.enter_context(internals.retyped(item, "float32"))
        yield


def build(model: keras.Model, x: Any) -> None:
    """Creates whatever weights `model` still lacks for inputs like `x`, and runs nothing."""
    if not all(layer.built for layer in internals.all_layers(model)):
        model(keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype.name), x))


def first_outputs(model: keras.Model, x: Any) -> Any:
    """Runs `model` on `x`. That builds it if need be, and changes nothing else."""
    build(model, x)
    with in_float32(model), watching(model, lambda *_: None):
        return model(x, training=False)
