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
SPARE_HEADROOM = 2.0**8


class OuterState(NamedTuple):
    """The field names are part of the saved format."""

    dynamic_scale: tf.Tensor
    step_counter: tf.Tensor  # applied steps since the last growth or skip
    skipped_steps: tf.Tensor
    consecutive_skips: tf.Tensor
    last_good_scale: tf.Tensor  # the scale of the last applied step
    bad_loss_run: tf.Tensor  # skipped steps in a row whose loss was not finite
    scale_before_bad_losses: tf.Tensor
    bad_loss_backoffs: tf.Tensor  # runs of bad losses that growth has not yet made up for

    @classmethod
    def initial(cls, initial_scale: float) -> OuterState:
        scale, zero = tf.constant(initial_scale, tf.float32), tf.constant(0, tf.int64)
        return cls(scale, zero, zero, zero, scale, zero, scale, zero)


class Evidence(NamedTuple):
    """What the rule knows of a step."""

    applied: tf.Tensor
    loss_is_finite: tf.Tensor
    sampled_peak: tf.Tensor  # the largest magnitude in a sample of the true gradients
    keeps_scale: tf.Tensor | bool = False  # a skip has a known cause other than this scale


@dataclass(frozen=True)
class OuterRule:
    """Grows the scale while steps succeed, and backs off when they do not.

        applied step: after `growth_steps` of them in a row, scale *= growth_factor
        skipped step: from the `hysteresis`-th of them in a row, scale *= backoff_factor

    Trouble that no scale can cure does not wear the scale down:

    - When three or more non-finite losses in a row end, the scale from before them returns. It
      backs off meanwhile, because a loss can overflow while its gradients only need a lower scale.
    - Isolated non-finite losses cause at most eight backoffs. Each growth allows one more.
    - If the first applied step after eight or more skips has room for a scale 2**8 times larger,
      the scale takes that room, up to the last scale that worked. One overflow undoes that.
    """

    growth_steps: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    hysteresis: int = 1
    min_scale: float = DEFAULT_MIN_SCALE
    max_scale: float = DEFAULT_MAX_SCALE

    def next_state(self, state: OuterState, evidence: Evidence) -> OuterState:
        ended = (state.bad_loss_run >= BAD_LOSS_RUN) & evidence.loss_is_finite
        scale = tf.where(ended, state.scale_before_bad_losses, state.dynamic_scale)
        state = state._replace(dynamic_scale=scale)
        applied, skipped = (
            self._after_applied(state, evidence),
            self._after_skipped(state, evidence),
        )
        return OuterState(
            *(tf.where(evidence.applied, a, s) for a, s in zip(applied, skipped, strict=True))
        )

    def next_counts(self, state: OuterState, applied: tf.Tensor) -> dict[str, tf.Tensor]:
        """The fields that move in a step which has no use for the scale."""
        skips = tf.cast(~applied, tf.int64)
        return {
            "step_counter": (state.step_counter + 1) % self.growth_steps * (1 - skips),
            "skipped_steps": state.skipped_steps + skips,
            "consecutive_skips": (state.consecutive_skips + 1) * skips,
        }

    def _after_applied(self, state: OuterState, evidence: Evidence) -> OuterState:
        zero, used = tf.zeros_like(state.step_counter), state.dynamic_scale
        grows = state.step_counter + 1 >= self.growth_steps
        scale = tf.where(grows, used * self.growth_factor, used)
        fitting = floats.floor_to_power_of_two(floats.FLOAT16_MAX / evidence.sampled_peak)
        returns = (state.consecutive_skips >= LONG_RUN) & (fitting >= used * SPARE_HEADROOM)
        returned = tf.maximum(scale, tf.minimum(fitting, state.last_good_scale))
        return state._replace(
            dynamic_scale=self._bounded(tf.where(returns, returned, scale)),
            step_counter=tf.where(grows, zero, state.step_counter + 1),
            consecutive_skips=zero,
            last_good_scale=used,
            bad_loss_run=zero,
            bad_loss_backoffs=tf.maximum(state.bad_loss_backoffs - tf.cast(grows, tf.int64), zero),
        )

    def _after_skipped(self, state: OuterState, evidence: Evidence) -> OuterState:
        zero, scale = tf.zeros_like(state.step_counter), state.dynamic_scale
        run = tf.where(evidence.loss_is_finite, zero, state.bad_loss_run + 1)
        starts_run = tf.equal(run, 1)
        ignored = starts_run & (state.bad_loss_backoffs >= BAD_LOSS_ALLOWANCE)
        is_kept = evidence.loss_is_finite & evidence.keeps_scale
        backs_off = ~ignored & ~is_kept & (state.consecutive_skips + 1 >= self.hysteresis)
        # If the scale jumped up after a long run of skips, this overflow undoes the jump.
        had_returned = evidence.loss_is_finite & (
            scale > state.last_good_scale * self.growth_factor
        )
        lowered = tf.where(had_returned, state.last_good_scale, scale * self.backoff_factor)
        return state._replace(
            dynamic_scale=self._bounded(tf.where(backs_off, lowered, scale)),
            step_counter=tf.where(ignored, state.step_counter, zero),
            skipped_steps=state.skipped_steps + 1,
            consecutive_skips=state.consecutive_skips + 1,
            bad_loss_run=run,
            scale_before_bad_losses=tf.where(starts_run, scale, state.scale_before_bad_losses),
            bad_loss_backoffs=state.bad_loss_backoffs + tf.cast(backs_off & starts_run, tf.int64),
        )

    def _bounded(self, scale: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(scale, self.min_scale), self.max_scale)
