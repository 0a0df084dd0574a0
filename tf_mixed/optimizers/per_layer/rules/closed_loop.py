"""The default per-layer rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.optimizers.outer_rule import OuterState
from tf_mixed.optimizers.per_layer.rules.layers import (
    Choice,
    LayerObservation,
    LayerState,
    SiteView,
    Verdict,
    as_scale,
    measured_scale,
)

# All are exponents of two. Float16 overflows at 16, and loses precision below -14.
FIRST_TARGET = 2.0
FIRST_CEILING = 10.0
# The lowest and the highest that a layer's largest value may be, with its gradient at that bound.
OUTPUT_AT_CEILING = (9.0, 13.0)
OUTPUT_AT_TARGET = (3.0, 7.0)
DRIFT = 1 / 64
BACKOFF = 12.0
LIMIT = 100.0

FREE_SKIPS = 3  # until this many steps were skipped, the floor keeps no margin
UNDERFLOW_SKIP_INTERVAL = 500  # applied steps in a row before another skip for underflow


class ClosedLoop:
    """Keeps the outer scale where it serves, and learns for each layer where it does not.

        reference:     max|gradient| at the sites before, or at this one if there are none
        at a site:     the outer scale, moved as far as needed for
                       2**target <= reference * scale <= 2**ceiling, but not below the floor
        each step:     ceiling and target follow the layer's gain, so that its largest float16
                       value lies at 2**13 and 2**7. They fall at once, and rise by DRIFT per step.
                       The ceiling stays within 4 powers of two of its ideal value. So does the
                       target, if a gradient came near underflow
        an overflow:   lowers the scale by 2**12, where it began

    The reference comes from this step, so a jump in the loss cannot overflow.

    The floor is the single scale that would just fit all layers. There is none until a step may
    have underflowed: a gradient came near underflow while a site lay below that scale. Such a step
    is skipped.
    """

    scales_before_products = False

    def chooser(
        self, state: LayerState, outer_scale: tf.Tensor, refresh: tf.Tensor | None
    ) -> _ClosedLoopChooser:
        return _ClosedLoopChooser(state, outer_scale)

    def verdict(self, state: LayerState, observed: LayerObservation, outer: OuterState) -> Verdict:
        sites, floor = observed.sites, state.floor
        overflowed = tf.reduce_any(sites.overflow_gain > 0)
        shortfall = _single_scale(observed, outer) * tf.reduce_max(sites.inverse_scale)
        # A floor lies below the single scale on purpose, so then skip only for a large shortfall,
        # and seldom.
        is_due = outer.step_counter >= UNDERFLOW_SKIP_INTERVAL
        is_short = tf.where(floor > 0, (shortfall > 4) & is_due, shortfall > 1.5)
        may_have_underflowed = is_short & tf.reduce_any(sites.near_underflow > 0) & ~overflowed
        raised = sites.inverse_scale * outer.dynamic_scale < 0.75
        only_raised = overflowed & tf.reduce_all(raised | tf.equal(sites.overflow_gain, 0))
        return Verdict(may_have_underflowed, may_have_underflowed | only_raised)

    def next_state(
        self, state: LayerState, observed: LayerObservation, outer: OuterState, applied: tf.Tensor
    ) -> LayerState:
        sites = observed.sites
        # An infinity that a mask dropped did no harm.
        blamed = (sites.overflow_gain > 0) & ~applied
        gain = tf.where(blamed, tf.maximum(sites.gain, sites.overflow_gain), sites.gain)
        log_gain = tf.clip_by_value(tf.math.log(gain) / math.log(2), -LIMIT, LIMIT)

        def follow(level: tf.Tensor, outputs: tuple[float, float], rises_at_once: Any) -> tf.Tensor:
            lowest, highest = (output - log_gain for output in outputs)
            risen = tf.where(rises_at_once, tf.maximum(level + DRIFT, lowest), level + DRIFT)
            return tf.where(gain > 0, tf.minimum(risen, highest), level)

        ceiling = follow(state.ceiling, OUTPUT_AT_CEILING, rises_at_once=True)
        # Raise the target slowly: it alone remembers an overflow in a value that is not measured.
        is_capped = sites.inverse_scale * outer.dynamic_scale > 1.5  # the ceiling set the scale
        target = follow(state.target, OUTPUT_AT_TARGET, (sites.near_underflow > 0) & ~is_capped)
        # Lower the target after each overflow, until the site follows the outer scale down.
        target = tf.where(blamed, tf.clip_by_value(state.target - BACKOFF, -LIMIT, target), target)
        scale = tf.where(applied, measured_scale(state, observed), state.scale)
        scale = tf.where(blamed, tf.maximum(scale * 2.0**-BACKOFF, floats.SMALLEST_SCALE), scale)
        floor = self._next_floor(state, observed, outer, tf.reduce_any(blamed))
        return LayerState(scale, target, ceiling, floor)

    def _next_floor(
        self,
        state: LayerState,
        observed: LayerObservation,
        outer: OuterState,
        overflowed: tf.Tensor,
    ) -> tf.Tensor:
        floor = tf.minimum(state.floor, outer.dynamic_scale)
        # The floor follows stock's scale exactly, until that has cost a few skipped steps.
        has_used_free_skips = outer.skipped_steps >= FREE_SKIPS
        is_near_underflow = tf.reduce_any(observed.sites.near_underflow > 0)
        margin = tf.where(is_near_underflow, tf.where(has_used_free_skips, 2.0, 1.0), 8.0)
        backoff = tf.where(has_used_free_skips & tf.equal(outer.consecutive_skips, 0), 8.0, 2.0)
        headroom = floats.FLOAT16_MAX / tf.reduce_max(observed.sites.peak) / margin
        floor = tf.minimum(tf.where(overflowed, floor / backoff, floor), headroom)
        is_reset = self.verdict(state, observed, outer).may_have_underflowed
        return tf.where(is_reset, _single_scale(observed, outer), floor)


def _single_scale(observed: LayerObservation, outer: OuterState) -> tf.Tensor:
    """The scale at which one dynamic scale would apply this step."""
    headroom = floats.FLOAT16_MAX / tf.reduce_max(observed.sites.peak) / outer.dynamic_scale
    return outer.dynamic_scale * as_scale(tf.minimum(headroom, 1.0))


class _ClosedLoopChooser:
    """Its hint is the peak of the gradient at the last site."""

    def __init__(self, state: LayerState, outer_scale: tf.Tensor) -> None:
        self.lowest, self.highest = map(floats.power_of_two, (state.target, state.ceiling))
        self.floor = tf.minimum(state.floor / outer_scale, 1.0)

    def choose(self, site: SiteView) -> Choice:
        reference = floats.peak(site.gradient) if site.hint is None else site.hint
        peak = reference if site.hint is None else None
        inverse = floats.inverse_power_of_two(reference)
        capped_scale = tf.minimum(self.highest[site.column] * inverse, 1.0)
        wanted = tf.maximum(
            tf.maximum(capped_scale, self.lowest[site.column] * inverse), self.floor
        )
        # A mask further on may drop an infinity. The other entries must survive until then.
        usable = (reference > 0) & (reference < math.inf)
        return Choice(as_scale(tf.where(usable, wanted, 1.0)), reference, peak)

    def hint(self, scale: tf.Tensor, peak: tf.Tensor) -> tf.Tensor:
        return peak

    def join(
        self, branches: Sequence[tuple[tf.Tensor, tf.Tensor | None]], unknown_gain: bool
    ) -> tf.Tensor | None:
        peaks = [hint for _, hint in branches]
        if unknown_gain or any(peak is None for peak in peaks):
            return None
        return functools.reduce(tf.maximum, peaks)
