"""Chooses the type of each product, from its layer's setting and from the product itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_mixed.autocasting import payoff
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.autocasting.products import multiplying
from tf_mixed.autocasting.products.callers import Requester
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import keras_layers, tf_traces
from tf_mixed.graph.call import Call


class ProductId(NamedTuple):
    layer: keras.Layer
    number: int  # how many come before it in a call of that layer
    and_later: bool = False  # the number is only a lower bound, so it stands for all from there on

    def may_be(self, number: int, and_later: bool) -> bool:
        """Whether it may be the product of its layer that is described so."""
        is_covered = and_later and number < self.number
        return number == self.number or is_covered or (self.and_later and self.number < number)


class Decision(NamedTuple):
    """How one product runs. It is also that product's row in the summary."""

    op: str
    operands: str  # their shapes
    dtype: str
    backward: str  # the type of the products in its gradient
    reason: str  # why `autocast` leaves it as it is
    is_worth_compiling: bool = False  # as in `payoff.Payoff`. The summary leaves it out.


@dataclasses.dataclass(frozen=True, eq=False)
class LayerSetting:
    """What `autocast` has set for one layer. A change makes a new one, and Keras saves none."""

    dtype: str
    reason: str  # why that is float32
    check: bool
    estimator: payoff.Estimator  # one for each call of `autocast`
    kept: frozenset[tuple[int, bool]] = frozenset()  # the products that rounding harms, as in an id
    marked_shapes: set[str] = dataclasses.field(default_factory=set)  # for `clusters`
    version: tf_traces.Version = dataclasses.field(default_factory=tf_traces.Version, init=False)


def of_forward(
    layer: keras.Layer,
    setting: LayerSetting,
    call: Call,
    place: Hashable,
    requester: Requester,
    is_kept: bool,
) -> Decision:
    """For a float32 product that the layer asks for. `is_kept` says that the check has moved it."""
    has_state = bool(keras_layers.own_statistics(layer)) and not keras_layers.is_quantized(layer)
    reason = setting.reason
    if not reason and requester is Requester.NUMERICAL_ROUTINE:
        reason = "it is a step of a solver, or of an image or signal function"
    reason = reason or multiplying.reason_for_float32(call, has_state)
    stored = [storage.stored_dtype(x) for x in call.operands if "Conv" not in call.op_type]
    return _decision(
        setting, call, place, reason, is_kept, is_stored_narrow=setting.dtype in stored
    )


def of_quantized_gradient(
    setting: LayerSetting, call: Call, place: Hashable, is_kept: bool
) -> Decision:
    reason = setting.reason or multiplying.reason_for_float32(call, has_state=False)
    return _decision(setting, call, place, reason, is_kept, is_gradient=True)


def _decision(
    setting: LayerSetting,
    call: Call,
    place: Hashable,
    reason: str,
    is_kept: bool,
    **of_payoff: bool,
) -> Decision:
    operands = _shapes(call.op_type, call.operands)
    found = payoff.Payoff(reason)
    if not reason:
        can_fuse = clusters.could_fuse(call, setting.marked_shapes)
        found = setting.estimator.payoff(call, place, can_fuse, **of_payoff)
    if reason := found.reason or ("its rounding does harm" if is_kept else ""):
        return Decision(call.op_type, operands, "float32", "float32", reason)
    op_type, dtype = "MatMul" if multiplying.is_flattened(call) else call.op_type, setting.dtype
    backward = f"{dtype} and float32" if multiplying.has_wide_gradient(call) else dtype
    return Decision(op_type, operands, dtype, backward, "", found.is_worth_compiling)


def unchanged(op_type: str, operands: Sequence[tf.Tensor], reason: str) -> Decision:
    """For a product that `autocast` cannot change. Without a `reason`, its op or type is why."""
    dtype = next((t.dtype for t in operands if t.dtype != tf.variant), tf.float32)
    cause = "its operands are not float32"
    if op_type.startswith("CudnnRNN"):
        cause = "it is cuDNN's fused op, which `use_cudnn=False` avoids"
    elif dtype == tf.float32:
        cause = "it is a fused or sparse op"
    backward = "none" if dtype.is_integer else dtype.name
    return Decision(op_type, _shapes(op_type, operands), dtype.name, backward, reason or cause)


def _shapes(op_type: str, operands: Sequence[tf.Tensor]) -> str:
    """With "?" for the first axis of the data, which usually counts the examples."""
    first, second = (operand.shape for operand in operands)
    if not (first.rank and second.rank):
        return "?"
    is_batched = second.rank > 2 and "Conv" not in op_type and first[:1] == second[:1]
    if op_type.startswith("CudnnRNN"):  # Keras may put the time steps first
        return f"?x?x{first[-1] or '?'} by {second[0] or '?'} weights"
    known = ([None, *first[1:]], [None, *second[1:]] if is_batched else second)
    return " by ".join("x".join(str(n or "?") for n in shape) for shape in known)
