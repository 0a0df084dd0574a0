"""Has XLA compile what it can of a graph that is not compiled as a whole.

Unfused, the ops around a float16 product move more bytes than float32 would. So a graph with such a
product marks its arithmetic, as `tf.xla.experimental.jit_scope` does, and TensorFlow compiles the
clusters of marked ops. A tape does not mark gradients, so the marking lasts until the graph ends.

TensorFlow stops compiling a cluster after some ten shapes, and runs its ops one by one for any
further shape. So a marked graph holds no op that only XLA has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container

import tensorflow as tf

from tf_mixed import devices, finite
from tf_mixed.autocasting import occasions
from tf_mixed.compat import tf_graphs, tf_xla
from tf_mixed.graph import op_types, walk
from tf_mixed.graph.call import Call

_XLA_MARK = "_XlaCompile"
# Grappler leaves a sum with this mark alone. The one that it would make instead splits a cluster.
_GRAPPLER_MARK = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"
_MOST_TRACES = 8
# Left out are random ops, which XLA draws differently, and gathers, whose indices it never checks.
_MARKED = {*op_types.FUSIBLE, *op_types.PRODUCTS, *op_types.SHAPE_OPS} | frozenset(
    """All Any ArgMax AvgPool AvgPoolGrad BatchToSpaceND BiasAddGrad Bitcast BitwiseAnd
    BroadcastGradientArgs ClipByValue ConcatOffset ConcatV2 Cos Cumsum DivNoNan DynamicStitch
    FloorDiv FloorMod IdentityN Invert InvertPermutation IsFinite IsInf IsNan L2Loss Log Log1p
    LogSoftmax LogicalAnd LogicalNot LogicalOr Max MaxPool MaxPoolGrad Mean Min MulNoNan NotEqual
    OneHot Pack PadV2 PreventGradient Prod Range ReciprocalGrad RsqrtGrad Selu SeluGrad Sign Sin
    Softmax SoftmaxCrossEntropyWithLogits SpaceToBatchND Split SplitV
    SqrtGrad Sum Unpack""".split()
)
# Only its kernel for a CPU refuses a label that is out of range.
_MARKED_ON_GPU = _MARKED | {"SparseSoftmaxCrossEntropyWithLogits"}
# XLA refuses these under `enable_op_determinism()`, and with them their whole cluster.
_NOT_DETERMINISTIC = {"MaxPoolGrad"}


def will_be_fused() -> bool:
    """Whether XLA gets the ops that are traced now, in a whole program or in clusters."""
    return tf_xla.will_be_compiled() or marks_for_xla(tf_graphs.current_graph())


def could_fuse(call: Call, seen: set[str]) -> bool:
    """Whether this product would be fused. `seen` has the shapes that its layer was marked for."""
    if tf.executing_eagerly() or will_be_fused():
        return will_be_fused()
    # Each new shape costs a compilation, so leave it where lengths vary, or traces keep coming.
    shapes, occasion = _shapes_of(call), occasions.current()
    has_few_traces = len(seen) < _MOST_TRACES or str(shapes) in seen
    may_wait = not occasion or occasion.may_compile(all(x.is_fully_defined() for x in shapes))
    return suits_xla(call) and has_few_traces and may_wait


def suits_xla(call: Call) -> bool:
    """Whether XLA may be used, and only the size of the batch can change."""
    return devices.may_use_xla() and all(shape[1:].is_fully_defined() for shape in _shapes_of(call))


def fuse_if_possible(call: Call, seen: set[str]) -> None:
    if not tf_xla.will_be_compiled() and could_fuse(call, seen):
        seen.add(str(_shapes_of(call)))
        mark_graph()


def mark_graph() -> None:
    if not (tf.executing_eagerly() or will_be_fused()) and devices.may_use_xla():
        marked = _MARKED if finite.on_cpu() else _MARKED_ON_GPU
        refused = _NOT_DETERMINISTIC if tf_xla.must_be_deterministic() else set()
        mark_for_xla(tf_graphs.current_graph(), marked - refused)


def _shapes_of(call: Call) -> list[tf.TensorShape]:
    return [walk.before_flattening(operand).shape for operand in call.operands]


def mark_for_xla(graph: tf.Graph, op_types: Container[str]) -> None:
    """Has TensorFlow compile the graph's ops of these types in clusters, those to come included."""
    mark = tf.compat.v1.AttrValue(b=True)
    for name in (_XLA_MARK, _GRAPPLER_MARK):
        for op in graph.get_operations():
            if op.type in op_types and name not in op.node_def.attr:
                op._set_attr(name, mark)  # noqa: SLF001
        graph._attr_scope_map.setdefault(name, lambda node: mark if node.op in op_types else None)  # noqa: SLF001


def in_cluster(is_marked: bool) -> contextlib.AbstractContextManager[object]:
    """For a conditional that XLA can compile. Unmarked, it would cut the cluster in two."""
    marks = {_XLA_MARK: tf.compat.v1.AttrValue(b=True)}
    return tf_graphs.current_graph()._attr_scope(marks if is_marked else {})  # noqa: SLF001


def marks_for_xla(graph: tf.Graph | None) -> bool:
    return graph is not None and _XLA_MARK in graph._attr_scope_map  # noqa: SLF001
