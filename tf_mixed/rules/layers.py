"""What the per-layer rules share: their state, what they observe, and their interface.

State is tied to trainable variables, because Keras builds and restores an optimizer from the
variable list alone. Each variable has a slot, and each site of the backward pass uses the slot of
the nearest variable that it feeds. Slot 0 serves gradients that belong to no variable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_mixed import floats


class LayerState(NamedTuple):
    """Float32 vectors with an entry per slot. The field order is part of the saved format."""

    scale: tf.Tensor  # the scale last measured, the outer scale included
    target: tf.Tensor  # log2 of the magnitude to which sites bring their gradient
    ceiling: tf.Tensor  # a bound on the target, left by an overflow


class LayerObservation(NamedTuple):
    """Vectors with an entry per slot. 0 means no news, so replicas combine them by a maximum."""

    peak: tf.Tensor  # the largest float16 value after the sites; inf if an overflow began there
    inverse_scale: tf.Tensor


class Product(NamedTuple):
    """The other operand of a matrix product or convolution."""

    weights: tf.Tensor
    terms: tf.Tensor  # how many terms each output entry sums


class SiteView(NamedTuple):
    """What a rule may look at to choose the factor at one site."""

    gradient: tf.Tensor
    peak: tf.Tensor  # max |gradient|
    scale: tf.Tensor  # the product of the factors so far, without the outer scale
    level: tf.Tensor  # 2 ** the slot's target
    product: Product | None


class LayerRule(Protocol):
    @property
    def scales_before_products(self) -> bool:
        """Whether sites stand at the input of a product rather than at its output."""

    @property
    def reuse_margin(self) -> float:
        """By how much a stored scale is lowered on the steps between two refreshes."""

    def factor(self, site: SiteView) -> tf.Tensor:
        """The factor wanted at a site. The caller rounds it down to a power of two."""

    def common_scale(self, branches: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        """The scale at which (gradient, scale) pairs meet."""

    def can_cure(self, state: LayerState, peak: tf.Tensor) -> tf.Tensor:
        """Whether a skipped step would lower a scale at which an overflow began."""

    def next_state(
        self, state: LayerState, seen: LayerObservation, applied: tf.Tensor
    ) -> LayerState: ...


def measured_scale(state: LayerState, seen: LayerObservation) -> tf.Tensor:
    """The scales of this step where there is news, and the stored ones elsewhere."""
    inverse = tf.clip_by_value(seen.inverse_scale, floats.SMALLEST_SCALE, floats.LARGEST_SCALE)
    return tf.where(seen.inverse_scale > 0, 1 / inverse, state.scale)
