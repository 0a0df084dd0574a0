"""Runs an update only if a predicate holds, and compiles it where that is safe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_mixed import finite
from tf_mixed.backward import linearity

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


def under_xla() -> Callable[[tf.Tensor, Callable[[], object]], None]:
    """The fastest form for this machine. docs/performance.md has the measurements."""
    return by_loop if finite.on_cpu() else by_selection


def by_selection(predicate: tf.Tensor, update: Callable[[], object]) -> None:
    """The form for XLA on a GPU: always update, then keep the old value or the new.

    The choice fuses into the update's kernels. A loop would stall while the host reads its
    predicate.
    """
    traced = tf.function(update, autograph=False).get_concrete_function()
    old = [(variable, tf.identity(variable)) for variable in traced.variables]
    traced()
    for variable, value in old:
        variable.assign(tf.where(predicate, variable, value))


def by_loop(predicate: tf.Tensor, update: Callable[[], object]) -> None:
    """The form for XLA on a CPU: a loop of zero or one trip.

    A loop updates its variables in place. XLA gives the results of a conditional buffers of their
    own, and copies every weight and moment through them.
    """

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        update()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, body, [predicate])


def by_conditional(predicate: tf.Tensor, update: Callable[[], object]) -> None:
    """The form for eager execution and plain graphs, whose variables may lie on many devices."""

    def branch() -> None:
        update()

    tf.cond(predicate, branch, lambda: None)


def run_compiled_if_possible(step: Callable[[], None]) -> None:
    """Traces `step` once, and runs it under XLA unless it holds an op that XLA may refuse."""
    traced = tf.function(step, autograph=False).get_concrete_function()
    if all(_is_compilable(op) for op in linearity.nested_ops(traced.graph.get_operations())):
        run_compiled(traced)
    else:
        traced()


def run_compiled(traced: Callable[[], Any]) -> Any:
    # Through a concrete function, since TensorFlow takes repeated first calls for retracing.
    return tf.function(
        lambda: traced(), jit_compile=True, autograph=False
    ).get_concrete_function()()


def _is_compilable(op: tf.Operation) -> bool:
    if linearity.is_block(op) or op.type == "Placeholder":
        return True
    return op.type in _COMPILABLE and all(
        t.dtype == tf.resource or (t.dtype != tf.string and t.shape.is_fully_defined())
        for t in op.outputs
    )
