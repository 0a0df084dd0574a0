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


def with_values(gradient: Any, values: tf.Tensor) -> Any:
    """`values`, as a sparse gradient with the same indices if `gradient` is one."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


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
        return with_values(self.scaled, floats.times(values_of(self.scaled), self.factor))

    def is_finite_as(self, dtype: tf.DType) -> tf.Tensor:
        """Whether the true gradient is finite in `dtype`, its variable's format."""
        values = values_of(self.scaled)
        if values.dtype == tf.float16 and dtype != tf.float16 and self.factor is not None:
            fits = tf.math.is_finite(floats.FLOAT16_MAX * self.factor)
            return finite.is_all_finite(values) & fits
        return finite.is_all_finite(tf.cast(values_of(self.true()), dtype))

    def prepared_for(self, variable: Any) -> Gradient:
        """The same gradient, in the form from which the update runs fastest."""
        if not tf.is_symbolic_tensor(self.scaled):
            return self
        if not internals.in_xla():  # the update is compiled only for known shapes
            known = self.scaled.shape.is_fully_defined()
            return (
                self
                if known
                else Gradient(tf.ensure_shape(self.scaled, variable.shape), self.factor)
            )
        op = self.scaled.op
        if self.factor is not None and op.type == "Cast" and op.inputs[0].dtype == tf.float16:
            return Gradient(op.inputs[0], self.factor)  # half the bytes to read
        return self


def map_present(function: Callable[[Any], Any], gradients: list[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]
