"""Chooses which entries of an operand share a scale.

Each vector that a product sums over may be an example, or a step of padding. So each has a scale of
its own, and an outlier harms no other. Two kinds of operand have one for each matrix instead,
because their gradients then cost far fewer bytes: weights, and under XLA the heads of attention.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_mixed.autocasting.products.operands import LOG2_MAX_PRODUCT
from tf_mixed.compat import tf_xla
from tf_mixed.graph import self_scaled
from tf_mixed.graph.axes import Axes
from tf_mixed.graph.call import Call

# The data gets less than half of the range: the weight gradient sums over all of its slices.
_LOG2_DATA_BOUND = 4.0
# What a layer may do to its variables before a product, as for LoRA or a reshaped kernel.
_WEIGHT_OPS = frozenset(
    """AddV2 Cast ExpandDims Identity MatMul Mul RealDiv Reshape Squeeze StopGradient
    Transpose""".split()
)


class Slices(NamedTuple):
    scale_axes: list[int]
    log2_bound: float


def choose(call: Call, axes: Axes) -> list[Slices]:
    """How to slice each of the two operands, and the bound on the norm of its slices."""
    # Kept axes reach the result. Batch axes are those of them that both operands have.
    kept = [axes.kept(i) for i in (0, 1)]
    batch = [[axis for axis in kept[i] if axes[i][axis] in axes[1 - i]] for i in (0, 1)]
    are_weights = list(map(is_weight, call.operands))
    # A weight gets one scale per matrix. Any other operand gets one per vector.
    chosen = [batch[i] if are_weights[i] and not are_weights[1 - i] else kept[i] for i in (0, 1)]
    if len(batch[0]) > 1 and not any(are_weights) and tf_xla.will_be_compiled():  # attention
        chosen = batch

    if chosen == batch:  # with equal bounds, one narrow gradient serves both its products
        first = LOG2_MAX_PRODUCT / 2
    else:
        first = _LOG2_DATA_BOUND if chosen[0] != batch[0] else LOG2_MAX_PRODUCT - _LOG2_DATA_BOUND
    return list(map(Slices, chosen, (first, LOG2_MAX_PRODUCT - first)))


def is_weight(tensor: tf.Tensor) -> bool:
    """Whether it is made of variables and scalars alone. Only a graph can tell."""
    return variables_in(tensor) is not None


def variables_in(tensor: tf.Tensor, depth: int = 8) -> list[tf.Tensor] | None:
    """The handles of the variables that a weight is made of. None for anything else."""
    if not (depth and tf.is_symbolic_tensor(tensor)):
        return None
    op = tensor.op
    if op.type == "ReadVariableOp" or tensor.shape.rank == 0:
        return [given for given in op.inputs if given.dtype == tf.resource]
    is_product = op.type == "IdentityN" and self_scaled.is_self_scaled(op)
    inputs = op.inputs[1:3] if is_product else op.inputs if op.type in _WEIGHT_OPS else []
    handles: list[tf.Tensor] | None = None
    for given in inputs:
        if given.dtype.is_floating:
            if (found := variables_in(given, depth - 1)) is None:
                return None
            handles = [*(handles or ()), *found]
    return handles
