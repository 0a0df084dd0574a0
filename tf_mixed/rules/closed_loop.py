"""The default per-layer rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from tf_mixed.rules.layers import LayerObservation, LayerState, SiteView, measured_scale

# All are exponents of two. Float16 overflows at 16, and loses precision below -14.
FIRST_TARGET = 2.0
HIGHEST_TARGET = 10.0
LOWEST_TARGET = -20.0
HIGHEST_OUTPUT = 12.0
SLACK = 3.0
DRIFT = 1 / 16
BACKOFF = 8.0
DEEPEST_CEILING = 12.0
CEILING_DRIFT = 1 / 128
LOWERED_IN_VAIN = HIGHEST_TARGET + 1  # a mark in the ceiling, until the next clean step


class ClosedLoop:
    """Brings each gradient to a target magnitude, and learns that target from what follows.

        at a site:       gradient *= 2**target / max|gradient|
        applied step:    the target moves so that the largest float16 value computed from the
                         site, often the weight gradient, lies between 2**9 and 2**12
        skipped step:    the target drops by 8 where a finite input gave a non-finite output

    The factor comes from this step's gradient, so a jump in the loss cannot overflow. Only the
    layer's gain, from its incoming gradient to its outputs, is learned.
    """

    scales_before_products = False
    reuse_margin = 2.0**-4

    def factor(self, site: SiteView) -> tf.Tensor:
        return site.level / site.peak

    def common_scale(self, branches: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        # The branch with the smallest scale holds the largest gradient.
        return functools.reduce(tf.minimum, [scale for _, scale in branches])

    def can_cure(self, state: LayerState, peak: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.math.is_inf(peak) & (state.ceiling < LOWERED_IN_VAIN))

    def next_state(
        self, state: LayerState, seen: LayerObservation, applied: tf.Tensor
    ) -> LayerState:
        overflowed = tf.math.is_inf(seen.peak)
        blamed = overflowed & ~applied
        measured = ((seen.peak > 0) | (seen.inverse_scale > 0)) & ~overflowed & applied
        scale = measured_scale(state, seen)
        lowered, tuned = _lowered(state, scale), _tuned(state, seen.peak)
        return LayerState(
            *(
                tf.where(blamed, low, tf.where(measured, new, old))
                for low, new, old in zip(lowered, tuned._replace(scale=scale), state, strict=True)
            )
        )


def _lowered(state: LayerState, scale: tf.Tensor) -> LayerState:
    # An overflow at the lowest target was not caused by the scale. Start again, rather than wait
    # for its end at a target that flushes the gradient.
    in_vain = state.target <= LOWEST_TARGET
    target = tf.where(in_vain, FIRST_TARGET, tf.maximum(state.target - BACKOFF, LOWEST_TARGET))
    return LayerState(scale * 2.0**-BACKOFF, target, tf.where(in_vain, LOWERED_IN_VAIN, target))


def _tuned(state: LayerState, peak: tf.Tensor) -> LayerState:
    room = HIGHEST_OUTPUT - tf.math.log(peak) / math.log(2)
    ideal = tf.clip_by_value(tf.floor(state.target) + room, LOWEST_TARGET, HIGHEST_TARGET)
    # The ceiling remembers overflows of values that are not observed. It lifts slowly, but never
    # stays so low that precision suffers.
    ceiling = tf.clip_by_value(
        state.ceiling + CEILING_DRIFT, ideal - DEEPEST_CEILING, HIGHEST_TARGET
    )
    target = tf.clip_by_value(state.target + DRIFT, ideal - SLACK, ideal)
    return state._replace(
        target=tf.maximum(tf.minimum(target, ceiling), LOWEST_TARGET), ceiling=ceiling
    )
