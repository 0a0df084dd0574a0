"""The per-layer rule of Zhao, Vogel, Ahmed and Luk (IJCAI 2020)."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.rules.layers import LayerObservation, LayerState, Product, SiteView, measured_scale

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
    reuse_margin = 1.0

    def factor(self, site: SiteView) -> tf.Tensor:
        # In float64, since the squares of a small float32 gradient underflow.
        gradient, peak = tf.cast(site.gradient, tf.float64), tf.cast(site.peak, tf.float64)
        if site.product is None:
            wanted, largest_output = self._wanted_at_cast(gradient), peak
        else:
            wanted, gain = self._wanted_at_product(gradient, site.product)
            largest_output = peak * gain
        wanted = tf.where(peak > 0, tf.maximum(wanted, 1.0), tf.ones_like(wanted))
        factor = tf.cast(tf.minimum(wanted, floats.FLOAT16_MAX / largest_output), tf.float32)
        bound = tf.minimum(self.max_layer_factor, self.max_accumulated_factor / site.scale)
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
        self, gradient: tf.Tensor, product: Product
    ) -> tuple[tf.Tensor, tf.Tensor]:
        weights, terms = tf.cast(product.weights, tf.float64), tf.cast(product.terms, tf.float64)
        power = tf.reduce_mean(tf.square(gradient)) * tf.reduce_mean(tf.square(weights))
        quantile = statistics.NormalDist().inv_cdf((1 + self.underflow_threshold) / 2)
        wanted = SMALLEST / (quantile * tf.sqrt(power * terms / 2))
        return wanted, terms * tf.reduce_max(tf.abs(weights))

    def common_scale(self, branches: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        """The largest of the branches' scales that overflows none of them."""
        scales = tf.stack([scale for _, scale in branches])
        if any(gradient.dtype != tf.float16 for gradient, _ in branches):
            return tf.reduce_min(scales)
        peaks = tf.stack([floats.largest_magnitude(gradient) for gradient, _ in branches])
        fits = scales * tf.reduce_max(peaks / scales) <= floats.FLOAT16_MAX
        return tf.reduce_max(tf.where(fits, scales, tf.reduce_min(scales)))

    def can_cure(self, state: LayerState, peak: tf.Tensor) -> tf.Tensor:
        return tf.constant(False)

    def next_state(
        self, state: LayerState, seen: LayerObservation, applied: tf.Tensor
    ) -> LayerState:
        return state._replace(scale=tf.where(applied, measured_scale(state, seen), state.scale))
