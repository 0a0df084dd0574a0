"""What the per-layer rules share: their state, what they observe, and their interface.

State is tied to trainable variables, because Keras builds and restores an optimizer from the
variable list alone. It is a table with a column for each variable, and each site of the backward
pass uses that of the nearest variable that it feeds. Column 0 serves gradients of no variable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.optimizers.outer_rule import OuterState

# A site's scale stays within this factor of 1, which leaves room for the outer scale in float32.
_SCALE_LIMIT = 2.0**94


class LayerState(NamedTuple):
    """Float32 vectors with an entry per column, and one scalar."""

    scale: tf.Tensor  # the scale last measured, the outer scale included
    target: tf.Tensor  # log2 of the lower bound on a site's scaled gradient
    ceiling: tf.Tensor  # log2 of the upper bound
    floor: tf.Tensor  # the lowest scale that any site may take, or 0

    def as_table(self) -> tf.Tensor:
        """The saved format. It has no row for the floor, so -floor replaces column 0's scale."""
        is_first = tf.equal(tf.range(self.scale.shape[0], dtype=tf.int64), 0)
        return tf.stack([tf.where(is_first, -self.floor, self.scale), self.target, self.ceiling])

    @classmethod
    def from_table(cls, table: tf.Tensor) -> LayerState:
        scale, target, ceiling = tf.unstack(table)
        return cls(scale, target, ceiling, floor=tf.maximum(-scale[0], 0.0))


class SiteReport(NamedTuple):
    """What sites measured, or 0 for nothing. Sites, time steps and replicas take the maximum."""

    gain: tf.Tensor  # the largest float16 value at the site's scale, over the site's reference
    overflow_gain: tf.Tensor  # the same or a guess at it, where an overflow began
    peak: tf.Tensor  # that largest value, without the scale
    inverse_scale: tf.Tensor
    near_underflow: tf.Tensor  # 1 if a tensor computed from the site's gradient is very small


OBSERVED_ROWS = len(SiteReport._fields) + 1  # of `LayerObservation.as_table`


class LayerObservation(NamedTuple):
    """Vectors with an entry per column. Scales include the outer one, and peaks are true ones."""

    sites: SiteReport
    inverse_fed_scale: tf.Tensor  # of the site that feeds the column's variable

    def as_table(self) -> tf.Tensor:
        return tf.stack([*self.sites, self.inverse_fed_scale])

    @classmethod
    def from_table(cls, table: tf.Tensor) -> LayerObservation:
        *sites, inverse_fed_scale = tf.unstack(table)
        return cls(SiteReport(*sites), inverse_fed_scale)


class OtherOperand(NamedTuple):
    """The other operand of a matrix product or convolution."""

    weights: tf.Tensor
    terms: tf.Tensor  # how many terms each output entry sums


class SiteView(NamedTuple):
    """What a rule may look at to choose the scale at one site."""

    gradient: tf.Tensor  # in float32, at the outer scale
    hint: tf.Tensor | None  # what the rule handed on from the sites before
    column: int
    product: OtherOperand | None  # if the site serves one product alone
    follows_cast: bool
    feeds_variable: bool


class Choice(NamedTuple):
    scale: tf.Tensor  # a power of two, on top of the outer scale
    reference: tf.Tensor  # the magnitude by which the scale was chosen
    peak: tf.Tensor | None  # max |gradient|, if the rule spent a pass over the gradient on it


class Chooser(Protocol):
    """Chooses the scales of one backward pass."""

    def choose(self, site: SiteView) -> Choice: ...

    def hint(self, scale: tf.Tensor, peak: tf.Tensor) -> tf.Tensor:
        """What a site hands on to the next ones."""

    def join(
        self, branches: Sequence[tuple[tf.Tensor, tf.Tensor | None]], unknown_gain: bool
    ) -> tf.Tensor | None:
        """The hint after an op that takes these (gradient, hint) pairs."""


class Verdict(NamedTuple):
    """What the sites' measurements mean for a step."""

    may_have_underflowed: tf.Tensor  # if so, the step is skipped although it is finite
    keeps_outer_scale: tf.Tensor  # if it is skipped, the outer scale is not the cause


class LayerRule(Protocol):
    @property
    def scales_before_products(self) -> bool:
        """Whether each product that passes a gradient on gets a site of its own."""

    def chooser(
        self, state: LayerState, outer_scale: tf.Tensor, refresh: tf.Tensor | None
    ) -> Chooser:
        """`refresh` says whether this is a step of `refresh_interval`. None stands for always."""

    def verdict(
        self, state: LayerState, observed: LayerObservation, outer: OuterState
    ) -> Verdict: ...

    def next_state(
        self, state: LayerState, observed: LayerObservation, outer: OuterState, applied: tf.Tensor
    ) -> LayerState:
        """`outer` is the state in which the step ran."""


def as_scale(wanted: tf.Tensor) -> tf.Tensor:
    """The usable scale at or below `wanted`."""
    bounded = tf.minimum(tf.maximum(wanted, 1 / _SCALE_LIMIT), _SCALE_LIMIT)
    return floats.floor_to_power_of_two(bounded)


def measured_scale(state: LayerState, observed: LayerObservation) -> tf.Tensor:
    """The scales of this step where they were measured, and the stored ones elsewhere."""
    inverse = tf.clip_by_value(
        observed.inverse_fed_scale, floats.SMALLEST_SCALE, floats.LARGEST_SCALE
    )
    return tf.where(observed.inverse_fed_scale > 0, 1 / inverse, state.scale)
