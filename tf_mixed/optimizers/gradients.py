"""Gradients that are still to be unscaled, and the check that none is unscaled twice.

Unscaling is put off so that XLA can fuse it into the check and into the update, and the true
gradient is never written to memory.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_mixed import finite, floats
from tf_mixed.compat import tf_graphs, tf_xla


class Gradient(NamedTuple):
    """The true gradient is `tensor * factor`. A factor of None stands for 1."""

    tensor: Any
    factor: tf.Tensor | None = None
    copies: Any = None  # of the true gradient, if `tf.distribute` holds one on each device
    is_local: bool | None = None  # it differs between the replicas, also after their reduction

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.tensor, tf.IndexedSlices)

    def unscaled_tensor(self) -> Any:
        if self.factor is None:
            return self.tensor
        return with_values(self.tensor, floats.times(values_of(self.tensor), self.factor))

    def unscaled(self) -> Gradient:
        """The same gradient, with its factor multiplied in."""
        return self._replace(tensor=self.unscaled_tensor(), factor=None)

    def is_finite_as(self, dtype: tf.DType) -> tf.Tensor:
        """Whether the true gradient is finite in `dtype`, its variable's format."""
        values = values_of(self.tensor)
        if values.dtype == tf.float16 and dtype != tf.float16 and self.factor is not None:
            fits = tf.math.is_finite(floats.FLOAT16_MAX * self.factor)
            return finite.is_all_finite(values) & fits
        return finite.is_all_finite(tf.cast(values_of(self.unscaled_tensor()), dtype))

    def prepared_for(self, variable: Any) -> Gradient:
        """The same gradient, in the form from which the update runs fastest."""
        if not tf.is_symbolic_tensor(self.tensor):
            return self
        if not tf_xla.in_xla():  # the update is compiled only for known shapes
            if self.tensor.shape.is_fully_defined():
                return self
            return Gradient(tf.ensure_shape(self.tensor, variable.shape), self.factor)
        op = self.tensor.op
        if self.factor is not None and op.type == "Cast" and op.inputs[0].dtype == tf.float16:
            # The float16 form has half the bytes to read.
            return Gradient(op.inputs[0], self.factor)
        return self


Gradients = list[Gradient | None]  # None for a variable that the loss does not depend on


def map_present(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]


def without_factors(tensors: Sequence[Any]) -> Gradients:
    """Gradients that have no scale to take off."""
    return map_present(Gradient, tensors)


def as_tensors(gradients: Sequence[Any]) -> list[Any]:
    return map_present(
        lambda g: g if isinstance(g, tf.IndexedSlices) else tf.convert_to_tensor(g), list(gradients)
    )


def values_of(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def with_values(gradient: Any, values: tf.Tensor) -> Any:
    """`values`, as a sparse gradient with the same indices if `gradient` is one."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


class UnscaleLog(threading.local):
    """The calls to `unscale_gradients` since the last `scale_loss`. Replicas are threads."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._graph: int | None = None
        self._given: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()
        self._returned: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()

    def record(self, given: Sequence[Any], returned: Sequence[Any]) -> None:
        self._graph = id(tf_graphs.current_graph())
        self._given.update(_by_identity(given))
        self._returned.update(_by_identity(returned))

    def check_before_unscale(self, gradients: Sequence[Any]) -> None:
        if any(key in self._returned and key not in self._given for key in _by_identity(gradients)):
            raise ValueError(
                "These gradients came from `unscale_gradients`, so they would be unscaled twice. "
                "Pass them to `apply_unscaled`."
            )

    def check_before_apply(self, gradients: Sequence[Any]) -> None:
        same_step = self._graph == id(tf_graphs.current_graph())
        if same_step and not any(key in self._given for key in _by_identity(gradients)):
            raise ValueError(
                "`apply` unscales what it is given, but `unscale_gradients` was called in this "
                "step, so the gradients would be unscaled twice. Pass unscaled gradients to "
                "`apply_unscaled`, or pass `apply` the tensors that the tape returned."
            )


def _by_identity(gradients: Sequence[Any]) -> dict[int, tf.Tensor]:
    return {id(values_of(g)): values_of(g) for g in gradients if g is not None}
