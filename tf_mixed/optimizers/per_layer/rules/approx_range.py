"""The per-layer rule of Zhao, Vogel, Ahmed and Luk (IJCAI 2020)."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.optimizers.outer_rule import OuterState
from tf_mixed.optimizers.per_layer.rules.layers import (
    Choice,
    LayerObservation,
    LayerState,
    OtherOperand,
    SiteView,
    Verdict,
    as_scale,
    measured_scale,
)

SMALLEST = 6e-8  # the paper's value for float16's smallest number


@dataclass(frozen=True)
class ApproxRange:
    """Raises a gradient just far enough that only a set share of it is expected to underflow.

        product:  its outputs are taken as normal, sigma = sqrt(mean(g^2) * mean(W^2) * n / 2)
                  b = max(1, u_min / (sqrt(2) * erfinv(t) * sigma))
                  b = min(b, u_max / (n * max|g| * max|W|))
        cast:     ln|g| over the non-zero entries is taken as normal (mu, s)
                  b = max(1, exp(ln(u_min) - mu - s * sqrt(2) * erfinv(2t - 1)))
                  b = min(b, u_max / max|g|)
        both:     b = min(b, max_layer_factor, max_accumulated_factor / a)

    Here t is `underflow_threshold`, and a is the product of the factors so far. It is an open
    loop: only the outer scale responds to an overflow.
    """

    underflow_threshold: float = 1e-3
    max_layer_factor: float = 16.0
    max_accumulated_factor: float = 1024.0

    scales_before_products = True

    def factor(
        self, gradient: tf.Tensor, accumulated: tf.Tensor, product: OtherOperand | None
    ) -> tf.Tensor:
        """The factor b for a gradient that has the scale a, before rounding."""
        # Use float64: the squares of a small float32 gradient underflow.
        gradient = tf.cast(gradient, tf.float64)
        peak = tf.reduce_max(tf.abs(gradient))
        if product is None:
            wanted, largest_output = self._wanted_at_cast(gradient), peak
        else:
            wanted, gain = self._wanted_at_product(gradient, product)
            largest_output = peak * gain
        wanted = tf.where(peak > 0, tf.maximum(wanted, 1.0), tf.ones_like(wanted))
        factor = tf.cast(tf.minimum(wanted, floats.FLOAT16_MAX / largest_output), tf.float32)
        bound = tf.minimum(self.max_layer_factor, self.max_accumulated_factor / accumulated)
        return tf.minimum(factor, bound)

    def _wanted_at_cast(self, gradient: tf.Tensor) -> tf.Tensor:
        non_zero = tf.not_equal(gradient, 0)
        weights = tf.cast(non_zero, tf.float64)
        logs = tf.math.log(tf.where(non_zero, tf.abs(gradient), tf.ones_like(gradient)))
        count = tf.reduce_sum(weights)
        mean = tf.reduce_sum(logs) / count
        deviation = tf.sqrt(tf.reduce_sum(weights * tf.square(logs - mean)) / count)
        quantile = statistics.NormalDist().inv_cdf(self.underflow_threshold)
        return tf.exp(math.log(SMALLEST) - mean - deviation * quantile)

    def _wanted_at_product(
        self, gradient: tf.Tensor, product: OtherOperand
    ) -> tuple[tf.Tensor, tf.Tensor]:
        weights, terms = tf.cast(product.weights, tf.float64), tf.cast(product.terms, tf.float64)
        power = tf.reduce_mean(tf.square(gradient)) * tf.reduce_mean(tf.square(weights))
        quantile = statistics.NormalDist().inv_cdf((1 + self.underflow_threshold) / 2)
        wanted = SMALLEST / (quantile * tf.sqrt(power * terms / 2))
        return wanted, terms * tf.reduce_max(tf.abs(weights))

    def common_scale(self, branches: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        """The largest of the branches' scales that overflows none of them."""
        scales = tf.stack([scale for _, scale in branches])
        peaks = tf.stack([floats.largest_magnitude(gradient) for gradient, _ in branches])
        fits = scales * tf.reduce_max(peaks / scales) <= floats.FLOAT16_MAX
        return tf.reduce_max(tf.where(fits, scales, tf.reduce_min(scales)))

    def chooser(
        self, state: LayerState, outer_scale: tf.Tensor, refresh: tf.Tensor | None
    ) -> _ApproxRangeChooser:
        return _ApproxRangeChooser(self, state.scale / outer_scale, refresh)

    def verdict(self, state: LayerState, observed: LayerObservation, outer: OuterState) -> Verdict:
        return Verdict(tf.constant(False), tf.constant(False))

    def next_state(
        self, state: LayerState, observed: LayerObservation, outer: OuterState, applied: tf.Tensor
    ) -> LayerState:
        return state._replace(scale=tf.where(applied, measured_scale(state, observed), state.scale))


@dataclass(frozen=True)
class _ApproxRangeChooser:
    """Its hint is the accumulated scale."""

    rule: ApproxRange
    stored: tf.Tensor
    refresh: tf.Tensor | None

    def choose(self, site: SiteView) -> Choice:
        scale = tf.constant(1.0) if site.hint is None else site.hint
        peak = floats.peak(site.gradient)

        def measure() -> tf.Tensor:
            factor = self.rule.factor(site.gradient * scale, scale, site.product)
            # A mask further on may drop an infinity. The other entries must survive until then.
            return as_scale(tf.where(peak < math.inf, scale * factor, scale))

        if site.product is not None or site.follows_cast:
            # Only the scale that a variable's gradient has is stored, and can be used again.
            if self.refresh is not None and site.feeds_variable and site.column > 0:
                scale = tf.cond(self.refresh, measure, lambda: as_scale(self.stored[site.column]))
            else:
                scale = measure()
        return Choice(scale, peak, peak)

    def hint(self, scale: tf.Tensor, peak: tf.Tensor) -> tf.Tensor:
        return scale

    def join(
        self, branches: Sequence[tuple[tf.Tensor, tf.Tensor | None]], unknown_gain: bool
    ) -> tf.Tensor | None:
        if all(hint is None for _, hint in branches):
            return None
        scaled = [(g, tf.constant(1.0) if hint is None else hint) for g, hint in branches]
        if unknown_gain or any(gradient.dtype != tf.float32 for gradient, _ in scaled):
            return tf.reduce_min(tf.stack([scale for _, scale in scaled]))
        return self.rule.common_scale([(gradient * scale, scale) for gradient, scale in scaled])
