"""The rule for the one scale that multiplies the loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_mixed import floats

DEFAULT_MIN_SCALE = 2.0**-64
DEFAULT_MAX_SCALE = 2.0**32
BAD_LOSS_RUN = 3
BAD_LOSS_ALLOWANCE = 8
LONG_RUN = 8


class OuterState(NamedTuple):
    """The field names are part of the saved format."""

    dynamic_scale: tf.Tensor
    step_counter: tf.Tensor  # applied steps since the last growth or skip
    skipped_steps: tf.Tensor
    consecutive_skips: tf.Tensor
    last_good_scale: tf.Tensor  # the scale of the last applied step
    bad_loss_run: tf.Tensor  # skipped steps in a row whose loss was not finite
    scale_before_bad_losses: tf.Tensor
    bad_loss_backoffs: tf.Tensor  # backoffs for a bad loss that growth has not yet made up for

    @classmethod
    def initial(cls, initial_scale: float) -> OuterState:
        scale, zero = tf.constant(initial_scale, tf.float32), tf.constant(0, tf.int64)
        return cls(scale, zero, zero, zero, scale, zero, scale, zero)


class Outcome(NamedTuple):
    applied: tf.Tensor
    loss_is_finite: tf.Tensor
    typical_gradient: tf.Tensor  # the largest magnitude in a sample of the true gradients


@dataclass(frozen=True)
class OuterRule:
    """Grows the scale while steps succeed, and backs off when they do not.

        applied step: after `growth_steps` of them in a row, scale *= growth_factor
        skipped step: from the `hysteresis`-th of them in a row, scale *= backoff_factor

    Trouble that no scale can cure does not wear the scale down:

    - The third non-finite loss in a row restores the scale from before the first, and holds it.
    - Scattered non-finite losses back off at most eight times more often than the scale grows.
    - The first applied step after eight or more skips returns to the last scale that worked, if
      its gradients would fit that scale. Should that overflow, one skip undoes the return.
    """

    growth_steps: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    hysteresis: int = 1
    min_scale: float = DEFAULT_MIN_SCALE
    max_scale: float = DEFAULT_MAX_SCALE

    def next_state(self, state: OuterState, outcome: Outcome) -> OuterState:
        applied, skipped = self._after_applied(state, outcome), self._after_skipped(state, outcome)
        return OuterState(
            *(tf.where(outcome.applied, a, s) for a, s in zip(applied, skipped, strict=True))
        )

    def _after_applied(self, state: OuterState, outcome: Outcome) -> OuterState:
        zero = tf.zeros_like(state.step_counter)
        grows = state.step_counter + 1 >= self.growth_steps
        scale = tf.where(grows, state.dynamic_scale * self.growth_factor, state.dynamic_scale)
        fits = outcome.typical_gradient * state.last_good_scale < floats.FLOAT16_MAX
        returns = (state.consecutive_skips >= LONG_RUN) & fits
        scale = tf.where(returns, tf.maximum(scale, state.last_good_scale), scale)
        return state._replace(
            dynamic_scale=self._bounded(scale),
            step_counter=tf.where(grows, zero, state.step_counter + 1),
            consecutive_skips=zero,
            last_good_scale=state.dynamic_scale,
            bad_loss_run=zero,
            bad_loss_backoffs=tf.maximum(state.bad_loss_backoffs - tf.cast(grows, tf.int64), zero),
        )

    def _after_skipped(self, state: OuterState, outcome: Outcome) -> OuterState:
        zero = tf.zeros_like(state.step_counter)
        scale, bad_loss = state.dynamic_scale, ~outcome.loss_is_finite
        run = tf.where(bad_loss, state.bad_loss_run + 1, zero)
        before = tf.where(run > 1, state.scale_before_bad_losses, scale)
        restores = run >= BAD_LOSS_RUN
        ignored = restores | (bad_loss & (state.bad_loss_backoffs >= BAD_LOSS_ALLOWANCE))
        backs_off = ~ignored & (state.consecutive_skips + 1 >= self.hysteresis)
        had_returned = ~bad_loss & (scale > state.last_good_scale * self.growth_factor)
        lowered = tf.where(had_returned, state.last_good_scale, scale * self.backoff_factor)
        scale = tf.where(restores, before, tf.where(backs_off, lowered, scale))
        return state._replace(
            dynamic_scale=self._bounded(scale),
            step_counter=tf.where(ignored, state.step_counter, zero),
            skipped_steps=state.skipped_steps + 1,
            consecutive_skips=state.consecutive_skips + 1,
            bad_loss_run=run,
            scale_before_bad_losses=before,
            bad_loss_backoffs=state.bad_loss_backoffs + tf.cast(backs_off & bad_loss, tf.int64),
        )

    def _bounded(self, scale: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(scale, self.min_scale), self.max_scale)
