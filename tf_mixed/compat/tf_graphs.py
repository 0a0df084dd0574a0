"""The graph that is being traced, and its ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry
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


def is_stateful_type(op_type: str) -> bool:
    """In eager execution, the type of a function's call is that function's name."""
    definition = op_def_registry.get(op_type)
    return bool((definition or context.context().get_function_def(op_type).signature).is_stateful)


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


def map_inputs_of_new_ops(
    graph: tf.Graph, inputs_for: Callable[[str, list[tf.Tensor]], list[tf.Tensor]]
) -> None:
    """`inputs_for` gets each op's type and inputs, and may itself add ops."""
    create = functools.partial(type(graph)._create_op_internal, graph)

    def create_mapped(op_type: str, inputs: Any, *args: Any, **kwargs: Any) -> tf.Operation:
        return create(op_type, inputs_for(op_type, list(inputs)), *args, **kwargs)

    graph._create_op_internal = create_mapped


def stop_mapping_inputs(graph: tf.Graph) -> None:
    with contextlib.suppress(AttributeError):
        del graph._create_op_internal


def when_traced(graph: tf.Graph, finish: Callable[[], None]) -> None:
    """Calls it once the function has returned, while its graph can still be changed."""
    graph._add_scope_exit_callback(finish)


def empty_op_after(earlier: Sequence[tf.Operation]) -> tf.Operation:
    """Grappler leaves it in place."""
    with earlier[0].graph.control_dependencies(earlier):
        op = tf.no_op()
    op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return op


def held_dtype(handle: tf.Tensor) -> tf.DType | None:
    """That of a variable, or of a tensor list's elements. None for other handles, or if unknown."""
    elements = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.as_dtype(elements[0].dtype) if len(elements) == 1 and elements[0].dtype else None


def new_variable(value: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that lives as long as the handle does. No strategy mirrors it."""
    handle = resource_variable_ops.eager_safe_variable_handle(value, value.shape, None, "", False)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle
