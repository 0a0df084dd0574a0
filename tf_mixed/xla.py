"""Compiles a part of a step, such as the update, within a graph that XLA does not compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_mixed import devices, finite
from tf_mixed.compat import tf_xla
from tf_mixed.graph import op_types, walk

_FEW_OPS = 8  # so few are not worth a compilation
_FEW_TENSORS, _MANY_ENTRIES = 4, 2**20
# XLA compiles all of these, and Keras's optimizers and schedules need no others.
_COMPILABLE = frozenset(
    """Abs Add AddN AddV2 All Any ArgMax AssignAddVariableOp AssignSubVariableOp
    AssignVariableOp BatchMatMulV2 Bitcast BitwiseAnd BroadcastTo Cast Ceil ClipByValue
    ConcatV2 Const Cos DivNoNan EnsureShape Equal Exp ExpandDims Fill Floor FloorDiv
    FloorMod Greater GreaterEqual Identity IdentityN IsFinite IsInf IsNan L2Loss Less
    LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min Minimum
    Mul MulNoNan Neg NoOp NotEqual OnesLike Pack Pow Prod Range ReadVariableOp RealDiv
    Reciprocal Reshape Round Rsqrt Select SelectV2 Shape Sign Sin Split SplitV Sqrt Square
    Squeeze StopGradient StridedSlice Sub Sum Tanh Transpose Unpack ZerosLike""".split()
)


def is_worth_compiling(tensors: Sequence[Any]) -> bool:
    """Whether to compile elementwise work on these, where the user did not ask for XLA.

    On a CPU, an update takes over 0.1 s per tensor to compile, and then saves some 4 ns per entry.
    On a GPU it also saves a launch per op.
    """
    if not devices.may_use_xla():
        return False
    entries = sum(tf.TensorShape(tensor.shape).num_elements() or 0 for tensor in tensors)
    return len(tensors) <= _FEW_TENSORS or entries >= _MANY_ENTRIES or not finite.on_cpu()


def run_compiled_if_possible(
    function: Callable[..., Any], *arguments: Any, device: str = ""
) -> Any:
    """Traces the call once, and runs it under XLA unless it holds an op that XLA may refuse."""
    with devices.on(device):
        with tf_xla.compiled_later():
            traced = tf.function(lambda: function(*arguments), autograph=False)
            traced = traced.get_concrete_function()
        ops = walk.nested_ops(traced.graph.get_operations())
        compiles = devices.may_use_xla() and len(ops) > _FEW_OPS and all(map(_compiles, ops))
        return _compiled(traced) if compiles else traced()


def _compiled(traced: Callable[[], Any]) -> Any:
    # Call a concrete function. Otherwise TensorFlow warns of retracing after a few models.
    compiled = tf.function(lambda: traced(), jit_compile=True, autograph=False)
    return compiled.get_concrete_function()()


def _compiles(op: tf.Operation) -> bool:
    if op.type in op_types.BLOCKS or op.type == "Placeholder":
        return True
    return op.type in _COMPILABLE and all(
        t.dtype == tf.resource or (t.dtype != tf.string and t.shape.is_fully_defined())
        for t in op.outputs
    )
