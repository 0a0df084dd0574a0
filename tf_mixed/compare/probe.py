"""Runs a model while watching every layer, and leaves it as it was."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import devices, scopes, transactions
from tf_mixed.compare import isolated, layer_names, leaks, modes
from tf_mixed.compat import keras_layers, keras_models, tf_graphs, tf_traces

Observer = Callable[[keras.Layer, list[tf.Tensor], list[tf.Tensor]], None]


def is_container(layer: keras.Layer) -> bool:
    """Whether `layer` only connects other layers."""
    return isinstance(layer, keras.Sequential | keras.Function)


def has_call(model: keras.Layer) -> bool:
    """False for a model whose `train_step` calls its parts, as a GAN's does."""
    return type(model).call is not keras.Model.call


def float_tensors(structure: Any) -> list[tf.Tensor]:
    items = keras.tree.flatten(structure)
    return [item for item in items if isinstance(item, tf.Tensor) and item.dtype.is_floating]


@contextlib.contextmanager
def watching(
    model: keras.Model,
    observe: Observer = lambda *_: None,
    enter: Callable[[keras.Layer, list[tf.Tensor]], None] = lambda *_: None,
) -> Iterator[keras.StatelessScope]:
    """Calls `enter(layer, inputs)` before each layer, and `observe(layer, inputs, outputs)` after.

    Changes of state go to the scope that it yields. Dropout and other noise are off, since their
    draws depend on the float format. Other threads call the layers as they are.
    """
    graph, thread = tf_graphs.current_graph(), threading.get_ident()

    def watched(layer: keras.Layer) -> Callable[..., Any]:
        call = getattr(layer, keras_layers.method_that_runs(layer))

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return call(*args, **kwargs)
            if kwargs.get("training") and draws_random_numbers(layer):
                kwargs["training"] = False
            # Tensors in the body of a loop, such as a recurrent cell's, are out of reach.
            if tf_graphs.current_graph() is not graph or is_container(layer):
                return call(*args, **kwargs)
            enter(layer, inputs := float_tensors((args, kwargs)))
            outputs = call(*args, **kwargs)
            observe(layer, inputs, float_tensors(outputs))
            return outputs

        return wrapper

    with contextlib.ExitStack() as stack:
        for layer in layer_names.nested_paths(model):
            stack.enter_context(
                scopes.shadowed(layer, keras_layers.method_that_runs(layer), watched(layer))
            )
        stack.enter_context(tf_traces.traced_as("watching"))
        stack.enter_context(modes.cost_ignored())
        stack.enter_context(np.errstate(over="ignore"))  # of constants, which the report names
        yield stack.enter_context(keras.StatelessScope(collect_losses=True))


def set_policy(layer: keras.Layer, policy: str) -> None:
    """Makes `layer` what it would be, had it been built under `policy`."""
    if layer.quantization_mode == "int8" and policy == "mixed_float16":  # Keras refuses that
        policy = "float32"
    keras_layers.set_own_policy(layer, keras_layers.policy_like(layer, policy))
    # It casts its statistics once, and a variance over 65504 then turns a feature into zeros.
    if isinstance(layer, keras.layers.Normalization) and layer.built:
        transactions.on_undo(vars(layer).update, {"mean": layer.mean, "variance": layer.variance})
        with tf.init_scope():
            if layer.weights:
                layer.finalize_state()
            else:  # they were given to its constructor
                layer.build_from_config(layer.get_build_config())


@contextlib.contextmanager
def policies(wanted: Mapping[keras.Layer, str]) -> Iterator[None]:
    """Changes the dtype policies of layers for a while."""
    key = frozenset((id(layer), name) for layer, name in wanted.items())
    with transactions.undone(), tf_traces.traced_as(key):
        for layer, name in wanted.items():
            set_policy(layer, name)
        yield


def float_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers, `model` among them, with a float32 or a mixed policy, quantized or not."""
    layers = [
        x for x in keras_layers.all_layers(model) if not isinstance(x, keras.layers.InputLayer)
    ]
    allowed = (None, *keras_layers.QUANTIZED)
    return [x for x in layers if x.variable_dtype == "float32" and x.quantization_mode in allowed]


@contextlib.contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """Has the model run in true float32, whatever its policies, and without `autocast`."""
    with modes.suspended(), devices.without_tf32(), under_float32_policies(model):
        yield


@contextlib.contextmanager
def under_float32_policies(model: keras.Model) -> Iterator[None]:
    # A nested model that was built on float16 tensors would go on rounding its inputs to that.
    nested = [x for x in layer_names.nested_paths(model) if is_container(x) and x.built]
    tensors = [tensor for x in nested for tensor in keras_models.symbolic_inputs(x)]
    inputs = [*tensors, *(keras_layers.producer(tensor)[0] for tensor in tensors)]
    narrow = [item for item in inputs if item.dtype in ("float16", "bfloat16")]
    with policies(dict.fromkeys(float_layers(model), "float32")):
        for item in narrow:
            transactions.assign(item.__dict__, "_dtype", "float32")
        yield


def build(model: keras.Model, x: Any) -> None:
    """Creates whatever weights `model` still lacks for inputs like `x`, and runs nothing."""
    if not all(layer.built for layer in keras_layers.all_layers(model)):
        model(keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype.name), x))


def traced(model: keras.Layer, function: Callable[..., Any], *data: Any) -> isolated.Program:
    """A program for the float tensors that it returns. That creates the weights which it uses."""
    with leaks.taken_back(model):
        return isolated.Program(lambda *x: {"outputs": float_tensors(function(*x))}, *data)


def trace_or_run(model: keras.Layer, x: Any, training: bool) -> Callable[..., list[Any]]:
    """Has the model's code see `x`, and returns a function that gives its float outputs.

    A model that cannot be traced runs eagerly. That also raises the clearest error.
    """
    call = functools.partial(model, training=training)
    with contextlib.suppress(Exception):
        program = traced(model, call, x)
        return lambda with_python=False: program.run(None, x, with_python=with_python)["outputs"]
    with watching(model):
        outputs = [tensor.numpy() for tensor in float_tensors(call(x))]
    return lambda with_python=False: outputs


def first_outputs(model: keras.Model, x: Any) -> Callable[..., list[Any]]:
    """As `trace_or_run`, in float32. That builds the model if need be, and changes nothing else."""
    build(model, x)
    with in_float32(model):
        return trace_or_run(model, x, training=False)


def draws_random_numbers(layer: keras.Layer) -> bool:
    return hasattr(layer, "seed_generator")
