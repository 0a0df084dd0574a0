"""The graph that is being traced, and its ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util, resource_variable_ops


def current_graph() -> Any:
    """The graph being traced, or None in eager execution."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def function_graph() -> Any:
    """As `current_graph`, but for the body of a loop or a conditional, that of its function."""
    graph = current_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def uses(graph: tf.Graph, variable: tf.Variable) -> bool:
    """Whether a function's graph reads or writes the variable so far, or any replica's copy."""
    with tf.init_scope():
        handles = {id(copy.handle) for copy in getattr(variable, "values", [variable])}
    return not handles.isdisjoint(map(id, graph.external_captures))


def is_stateful(op: tf.Operation) -> bool:
    return bool(op.op_def is None or op.op_def.is_stateful)


def side_effects(graph: tf.Graph) -> list[tf.Operation]:
    """The ops of a traced function that run whether or not its results need them."""
    return list(graph.control_outputs)


def called_graphs(op: tf.Operation) -> dict[str, list[tf.Graph]]:
    """The bodies of a call, loop or conditional, by the attribute that names them."""
    graphs = {}
    for key, value in op.node_def.attr.items():
        if functions := _functions(value):
            graphs[key] = [op.graph._get_function(f.name).graph for f in functions]
    return graphs


def _functions(attribute: Any) -> list[Any]:
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)


def copy_op(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    controls: Sequence[tf.Operation],
    widened: bool = False,
) -> tf.Operation:
    """Emits `op` again in the current graph, on other inputs. `widened` makes float16 float32."""
    graph = tf.compat.v1.get_default_graph()
    # "_class" colocates with other ops by name, and those may not exist in this graph.
    attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
    for key, value in attributes.items():
        if widened and value.type == tf.float16.as_datatype_enum:
            attributes[key] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        for function in _functions(value):
            graph._add_function_recursive(op.graph._get_function(function.name))
    name = f"{op.name}_scaled"  # Horovod tells collectives apart by the last part of the name
    with graph.control_dependencies(controls), graph.device(op.device or (lambda o: o.device)):
        copy = graph.create_op(op.type, list(inputs), attrs=attributes, name=name)
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
        if not widened:
            handle_data_util.copy_handle_data(old, new)
    return copy


def held_dtype(handle: tf.Tensor) -> tf.DType | None:
    """That of a variable, or of a tensor list's elements. None for other handles, or if unknown."""
    elements = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.as_dtype(elements[0].dtype) if len(elements) == 1 and elements[0].dtype else None


def new_variable(value: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that lives as long as the handle does. No strategy mirrors it."""
    handle = resource_variable_ops.eager_safe_variable_handle(value, value.shape, None, "", False)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle
