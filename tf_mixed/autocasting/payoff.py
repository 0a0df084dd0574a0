"""Whether a product gains from float16: the arithmetic that it saves, against the added traffic.

A card does some number of float32 operations in the time that it moves a byte, its *ridge*. Float16
pays if the product has more operations than that for each byte that narrowing adds. It adds few
where XLA fuses it. In a plain graph that takes a compilation, which only a large product repays.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from typing import NamedTuple, cast, final

import keras
import tensorflow as tf

from tf_mixed import devices, finite
from tf_mixed.autocasting import occasions
from tf_mixed.autocasting.fusion import clusters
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
# A T4 sums so many terms in some 17 microseconds, the time of a few launches.
FEWEST_TERMS_TO_COMPILE = 2**26
TOO_SMALL = "it is too small to gain"
WITHOUT_XLA = f"{TOO_SMALL} without XLA"
CHOICES = ("auto", "gpu", "all")


class Payoff(NamedTuple):
    reason: str = ""  # for float32
    is_worth_compiling: bool = True  # in a graph that XLA does not get as a whole


@final
class Estimator:
    """Serves one call of `autocast`, whose argument `products` is the `choice`."""

    def __init__(self, model: keras.Layer, choice: str) -> None:
        self.model, self._choice = weakref.ref(model), choice
        self._weights, self._is_built = 0, False

    def payoff(
        self,
        call: Call,
        place: Hashable,
        can_fuse: bool,
        is_stored_narrow: bool = False,
        is_gradient: bool = False,
    ) -> Payoff:
        """`place` is as in a `ProductLog`. A weight that `is_stored_narrow` needs no narrowing."""
        if self._choice == "all" or modes.current().ignores_cost:
            return Payoff()
        if (axes := labelling.of(call)) is None:
            return Payoff()
        is_training = (
            is_gradient or modes.current().is_training or tf_tapes.is_recorded(call.operands)
        )
        entries = _entries(walk.before_flattening(call.operands[0]))
        is_large = entries * _uses(call, axes, 0) >= FEWEST_TERMS_TO_COMPILE
        is_fused = clusters.will_be_fused() or (can_fuse and is_large)
        is_card = self._choice == "gpu" or not finite.on_cpu()
        # A CPU gains nothing anywhere. It is for trying float16 out, unless a large model predicts.
        is_free = is_stored_narrow if is_card else is_training or not self._has_large_model()
        reason = "" if is_free else _reason_for_float32(call, axes, is_fused, is_training)
        may_be_exported = not (is_card or occasions.current())  # and then run on a card
        own = Payoff(reason, is_large or may_be_exported)
        return _as_for_full_batch(call, (place, is_training, is_gradient), own)

    def _has_large_model(self) -> bool:
        if not self._is_built and (model := self.model()):
            self._weights = sum(math.prod(weight.shape) for weight in model.weights)
            self._is_built = model.built
        return self._weights > _LARGE_MODEL


def _as_for_full_batch(call: Call, key: Hashable, own: Payoff) -> Payoff:
    """That of the same product on this occasion, where its operands were known to be largest."""
    occasion = occasions.current()
    if occasion is None or occasion.size is None or modes.current().is_isolated:
        return own
    size = math.prod(walk.before_flattening(x).shape.num_elements() or 0 for x in call.operands)
    largest, known = occasion.choices.get(key, (1, own))
    if size < largest:
        return cast("Payoff", known)
    occasion.choices[key] = (size, own)
    return own


def _reason_for_float32(call: Call, axes: Axes, is_fused: bool, is_training: bool) -> str:
    uses = [_uses(call, axes, i) for i in (0, 1)]
    weights = [n for n, x in zip(uses, call.operands, strict=True) if slices.is_weight(x)]
    added = sum(_FUSED_WEIGHT / n for n in weights) / (_USES_IN_TRAINING if is_training else 1)
    if min(uses) < _FEWEST_USES or added * _ridge() > _OPERATIONS_PER_TERM:
        return TOO_SMALL
    terms = labelling.terms(call, axes) or _UNKNOWN_LENGTH
    added = sum(_UNFUSED_OPERAND / n for n in uses) + _UNFUSED_RESULT / terms
    return "" if is_fused or added * _ridge() <= _OPERATIONS_PER_TERM else WITHOUT_XLA


def _entries(tensor: tf.Tensor) -> int:
    return math.prod(_UNKNOWN_LENGTH if length is None else length for length in tensor.shape)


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
