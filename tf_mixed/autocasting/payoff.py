"""Whether a product gains from float16: the arithmetic that it saves, against the added traffic.

A card does some number of float32 operations in the time that it moves a byte, its *ridge*. Float16
pays if the product has more operations than that for each byte that narrowing adds.
"""

from __future__ import annotations

import math
import weakref

import keras

from tf_mixed import devices, finite
from tf_mixed.autocasting.products import slices
from tf_mixed.compare import modes
from tf_mixed.compat import tf_tapes
from tf_mixed.graph import axes as labelling
from tf_mixed.graph import walk
from tf_mixed.graph.axes import Axes
from tf_mixed.graph.call import Call

# By their data sheets, a T4 and a V100 have 25 and 17. With TF32, an A100 must reach 200 to gain.
_RIDGE, _RIDGE_WITH_TF32 = 25, 200
# The bytes added for each entry. XLA narrows data in the kernel that computes it, at no cost.
_FUSED_WEIGHT, _UNFUSED_OPERAND, _UNFUSED_RESULT = 8, 48, 22
_FEWEST_USES = 8  # data that is used less is stored data, such as a cache of keys, or feeds a head
_USES_IN_TRAINING = 3  # one forward product, and two backward
_OPERATIONS_PER_TERM = 2  # a multiplication and an addition
_UNKNOWN_LENGTH = 1024
_LARGE_MODEL = 2**24  # weights
TOO_SMALL = "it is too small to gain"


class ModelSize:
    """Counts a model's weights, once it has them all."""

    def __init__(self, model: keras.Layer) -> None:
        self._model, self._count, self._is_final = weakref.ref(model), 0, False

    def is_large(self) -> bool:
        if not self._is_final and (model := self._model()):
            self._count = sum(math.prod(weight.shape) for weight in model.weights)
            self._is_final = model.built
        return self._count > _LARGE_MODEL


def reason_for_float32(
    call: Call,
    is_fused: bool,
    size: ModelSize,
    is_stored_narrow: bool = False,
    is_gradient: bool = False,
) -> str:
    """A CPU gains nothing anywhere. It is for trying float16 out, unless a large model predicts.

    `is_stored_narrow` says that the weight has the narrow type already.
    """
    is_training = is_gradient or tf_tapes.is_recorded(call.operands)
    if modes.current().ignores_cost or (finite.on_cpu() and (is_training or not size.is_large())):
        return ""
    if (axes := labelling.of(call)) is None:
        return ""
    if is_stored_narrow and not finite.on_cpu():  # widening the weight is what would cost
        return ""
    uses = [_uses(call, axes, i) for i in (0, 1)]
    if is_fused:
        weights = [n for n, x in zip(uses, call.operands, strict=True) if slices.is_weight(x)]
        added = sum(_FUSED_WEIGHT / n for n in weights) / (_USES_IN_TRAINING if is_training else 1)
    else:
        terms = labelling.terms(call, axes) or _UNKNOWN_LENGTH
        added = sum(_UNFUSED_OPERAND / n for n in uses) + _UNFUSED_RESULT / terms
    if min(uses) >= _FEWEST_USES and added * _ridge() <= _OPERATIONS_PER_TERM:
        return ""
    return TOO_SMALL if is_fused else f"{TOO_SMALL} without XLA"


def _uses(call: Call, axes: Axes, index: int) -> int:
    """How many terms each entry of one operand is part of."""
    other, labels = call.operands[1 - index].shape, axes[1 - index]
    free = [
        n
        for n, label in zip(other, labels, strict=True)
        if label is None or label not in axes[index]
    ]
    if index == 1 and call.op_type == "MatMul" and not call.attributes["transpose_a"]:
        whole = walk.before_flattening(call.operands[0]).shape
        free = list(whole[:-1]) if whole[-1] == other[-1] else free
    if "Conv" not in call.op_type and free == [None, 1]:  # one token each, of a few sequences
        return 1
    return max(1, math.prod(_UNKNOWN_LENGTH if length is None else length for length in free))


def _ridge() -> int:
    return _RIDGE_WITH_TF32 if devices.uses_tf32() else _RIDGE
