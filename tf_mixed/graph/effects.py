"""What a traced function does besides returning its results."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils

from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types, walk

# Stateful ops, by the start of their names, that change nothing but variables.
_HARMLESS = (
    *"Assign ReadVariable Resource RngReadAndSkip VariableShape VarIsInitialized".split(),
    *"Assert CheckNumerics CudnnRNN LookupTableFind LookupTableSize Print Timestamp".split(),
    "Horovod",  # but for its collectives
    *op_types.BLOCKS,
)
# These may also run twice, if all ranks or replicas do that.
_REPEATABLE = ("Collective", "Horovod", "Nccl", "Write")


def with_effects(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """The stateful ops and the collectives among `ops`, and in their bodies at any depth."""
    graphs: set[tf.Graph] = set()
    found, pending = [], list(ops)
    for op in pending:
        if tf_graphs.is_stateful(op) or is_collective(op):
            found.append(op)
        for body in set(walk.bodies(op)) - graphs:  # many ops may share one
            graphs.add(body)
            pending += body.get_operations()
    return found


def is_lasting(op: tf.Operation) -> bool:
    """Whether an op with an effect changes more than variables, or waits for other ranks."""
    return is_collective(op) or not (op.type.startswith(_HARMLESS) or is_random(op))


def cannot_be_repeated(op_type: str, inputs: Sequence[tf.Tensor]) -> bool:
    """As `is_lasting`, for an op that has run eagerly. A random one would draw anew."""
    if op_type.startswith("Horovod"):
        return bool(inputs)
    is_harmless = op_type.startswith((*_HARMLESS, "VarHandleOp"))
    return not is_harmless and tf_graphs.is_stateful_type(op_type)


def is_collective(op: tf.Operation) -> bool:
    """Horovod does not declare those stateful. Its other ops, which tell ranks, have no input."""
    return bool(op.type.startswith("Horovod") and op.inputs)


def is_random(op: tf.Operation) -> bool:
    """Whether it draws from a state in its kernel. Keras's draws keep theirs in a variable."""
    is_seeded = tf_graphs.is_stateful(op) and "seed2" in op.node_def.attr
    return is_seeded and not op.type.startswith("CudnnRNN")


def can_be_repeated(graph: tf.Graph, ranks_agree: bool) -> bool:
    """Whether running it twice is like running it once, if its variables are restored between.

    `ranks_agree` says whether Horovod's ranks in one process set would all repeat it.
    """
    lasting = list(filter(is_lasting, with_effects(graph.get_operations())))
    process_sets = {op.node_def.attr["process_set_id"].i for op in filter(is_collective, lasting)}
    return len(process_sets) <= ranks_agree and all(x.type.startswith(_REPEATABLE) for x in lasting)


def written_variables(graph: tf.Graph, ignored_scope: str) -> list[tuple[tf.Tensor, tf.DType]]:
    """The handle and type of each captured variable that an op outside a name scope may change."""
    written = written_inputs(graph.get_operations(), ignored_scope)
    pairs = [(outer, inner) for outer, inner in graph.captures if inner.ref() in written]
    return [(outer, dtype) for outer, inner in pairs if (dtype := tf_graphs.held_dtype(inner))]


def written_inputs(ops: Sequence[tf.Operation], ignored_scope: str = "") -> set[object]:
    """The references of those inputs of their graph whose resources the ops may change."""
    written = []
    for op in filter(tf_graphs.is_stateful, ops):
        if ignored_scope and ignored_scope in op.name:
            continue
        if op.type not in op_types.BLOCKS:
            written += written_handles(op)
        for body in walk.bodies(op):
            inside = written_inputs(body.get_operations(), ignored_scope)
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
