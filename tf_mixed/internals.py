"""Every private TensorFlow or Keras name that the package needs, and nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util, handle_data_util


def current_graph() -> tf.Graph | None:
    """The graph being traced, or None in eager execution."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    graph = current_graph()
    return graph is not None and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open gradient tape would record an op on any of these tensors."""
    return bool(record.should_record_backprop(list(tensors)))


def is_stateful(op: tf.Operation) -> bool:
    return bool(op.op_def is None or op.op_def.is_stateful)


def called_graphs(op: tf.Operation) -> dict[str, list[tf.Graph]]:
    """The bodies of a call, loop or conditional, by the attribute that names them."""
    graphs = {}
    for key, value in op.node_def.attr.items():
        functions = [value.func] if value.HasField("func") else list(value.list.func)
        if functions:
            graphs[key] = [op.graph._get_function(f.name).graph for f in functions]
    return graphs


def must_compile(op: tf.Operation) -> bool:
    """Whether `op` calls a `tf.function(jit_compile=True)`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], controls: Sequence[tf.Operation]
) -> tf.Operation:
    """Emits `op` again in the current graph, on other inputs."""
    graph = tf.compat.v1.get_default_graph()
    # "_class" colocates with other ops by name, and those may not exist in this graph.
    attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
    with graph.control_dependencies(controls), graph.device(op.device or (lambda o: o.device)):
        copy = graph.create_op(
            op.type, list(inputs), [t.dtype for t in op.outputs], attrs=attributes, name=op.name
        )
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    return copy


@contextlib.contextmanager
def without_merge_calls(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Lets a Keras optimizer run in cross-replica context.

    There it finds no replica context and so does not reduce the gradients a second time, and its
    conditionals (accumulation, EMA) hold no `merge_call`, which TensorFlow forbids.
    """
    strategy.extended._use_merge_call = lambda: False
    try:
        yield
    finally:
        del strategy.extended._use_merge_call


def known_variables(optimizer: keras.Optimizer) -> list[Any]:
    """The variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int | None:
    """The position of `variable` in `known_variables`, or None for anything else."""
    if not isinstance(variable, keras.Variable | tf.Variable):
        return None
    index: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return index


def raw_iterations(optimizer: keras.Optimizer) -> keras.Variable:
    """The number of `apply` calls, which `iterations` divides by the accumulation steps."""
    return optimizer._iterations


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[Any, keras.Variable]]:
    """The (variable, average) pairs of an optimizer with `use_ema=True`."""
    averages = getattr(optimizer, "_model_variables_moving_average", [])
    pairs = zip(known_variables(optimizer), averages, strict=False)
    return [(variable, average) for variable, average in pairs if average is not None]


def track_in_checkpoints(owner: Any, name: str, variable: keras.Variable) -> None:
    """Makes `variable` part of what `tf.train.Checkpoint` saves and restores for `owner`."""
    owner._track_trackable(variable, name=name, overwrite=True)
