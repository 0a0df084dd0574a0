"""What a traced function does besides returning its results."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils

from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types, walk

# Stateful ops, by the start of their names, that change only variables or nothing that counts.
_REPEATABLE = (
    *"Assign ReadVariable Resource RngReadAndSkip VariableShape VarIsInitialized".split(),
    *"Assert CheckNumerics Print Timestamp Write".split(),
    *"CudnnRNN Multinomial ParameterizedTruncatedNormal Random TruncatedNormal".split(),
    *"Collective LookupTableFind LookupTableSize Nccl".split(),
    *op_types.BLOCKS,
)


def can_be_repeated(graph: tf.Graph, ranks_agree: bool) -> bool:
    """Whether running it twice is like running it once, if its variables are restored between.

    `ranks_agree` says whether Horovod's ranks in one process set would all repeat it.
    """
    ops = [op for op in walk.nested_ops(graph.get_operations()) if tf_graphs.is_stateful(op)]
    collectives = [op for op in ops if op.type.startswith("Horovod")]
    attributes = (op.node_def.attr for op in collectives)
    process_sets = {a["process_set_id"].i for a in attributes if "process_set_id" in a}
    is_allowed = (*_REPEATABLE, "Horovod")
    return len(process_sets) <= ranks_agree and all(op.type.startswith(is_allowed) for op in ops)


def written_variables(graph: tf.Graph, ignored_scope: str) -> list[tuple[tf.Tensor, tf.DType]]:
    """The handle and type of each captured variable that an op outside a name scope may change."""
    written = _written_inputs(graph, ignored_scope)
    pairs = [(outer, inner) for outer, inner in graph.captures if inner.ref() in written]
    return [(outer, dtype) for outer, inner in pairs if (dtype := tf_graphs.held_dtype(inner))]


def _written_inputs(graph: tf.Graph, ignored_scope: str) -> set[object]:
    written = []
    for op in graph.get_operations():
        if ignored_scope in op.name or op.type == "Identity":
            continue
        if op.type not in op_types.BLOCKS:
            written += written_handles(op)
        for body in walk.bodies(op):
            inside = _written_inputs(body, ignored_scope)
            # A conditional's first input is its predicate, which its bodies lack.
            pairs = zip(reversed(op.inputs[:]), reversed(body.inputs), strict=False)
            written += [given for given, inner in pairs if inner.ref() in inside]
    return {_origin(handle).ref() for handle in written}


def _origin(handle: tf.Tensor) -> tf.Tensor:
    is_passed_on = handle.op.type == "Identity" or handle.op.type in op_types.LOOPS
    return _origin(handle.op.inputs[handle.value_index]) if is_passed_on else handle


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    """Those of its resource inputs that an op may change."""
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])
