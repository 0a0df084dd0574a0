"""Gradients that are still to be unscaled.

Unscaling is put off so that XLA can fuse it into the check and into the update, and the true
gradient is never written to memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_mixed import finite, floats, internals


def values_of(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    """Applies `function` to a dense gradient, or to the values of a sparse one."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


class Gradient(NamedTuple):
    """The true gradient is `scaled * factor`. A factor of None stands for 1."""

    scaled: Any
    factor: tf.Tensor | None = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.scaled, tf.IndexedSlices)

    def true(self) -> Any:
        if self.factor is None:
            return self.scaled
        return map_values(lambda values: floats.times(values, self.factor), self.scaled)

    def is_finite_as(self, dtype: tf.DType) -> tf.Tensor:
        """Whether the true gradient is finite in `dtype`, its variable's format."""
        values = values_of(self.scaled)
        if values.dtype == tf.float16 and dtype != tf.float16 and self.factor is not None:
            fits = tf.math.is_finite(floats.FLOAT16_MAX * self.factor)
            return finite.is_all_finite(values) & fits
        return finite.is_all_finite(tf.cast(values_of(self.true()), dtype))

    def before_last_cast(self) -> Gradient:
        """The float16 tensor that this one was cast from, which is half the bytes to read."""
        if internals.in_xla() and self.factor is not None and tf.is_symbolic_tensor(self.scaled):
            op = self.scaled.op
            if op.type == "Cast" and (op.inputs[0].dtype, self.scaled.dtype) == _WIDENING:
                return self._replace(scaled=op.inputs[0])
        return self


_WIDENING = (tf.float16, tf.float32)


def map_present(function: Callable[[Any], Any], gradients: list[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]
