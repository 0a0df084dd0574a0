"""Catches calls in an order that would silently give gradients of the wrong size."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_mixed import internals
from tf_mixed.optimizers.gradients import values_of


def warn_once(seen: set[str], message: str) -> None:
    if message not in seen:
        seen.add(message)
        warnings.warn(message, stacklevel=3)


class UnscaleLog(threading.local):
    """The calls to `unscale_gradients` since the last `scale_loss`. Replicas are threads."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._graph: int | None = None
        self._given: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()
        self._returned: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()

    def record(self, given: Sequence[Any], returned: Sequence[Any]) -> None:
        self._graph = id(internals.current_graph())
        self._given.update(_by_identity(given))
        self._returned.update(_by_identity(returned))

    def check_before_unscale(self, gradients: Sequence[Any]) -> None:
        if any(key in self._returned and key not in self._given for key in _by_identity(gradients)):
            raise ValueError(
                "These gradients came from `unscale_gradients`, so they would be unscaled twice. "
                "Pass them to `apply_unscaled`."
            )

    def check_before_apply(self, gradients: Sequence[Any]) -> None:
        same_step = self._graph == id(internals.current_graph())
        if same_step and not any(key in self._given for key in _by_identity(gradients)):
            raise ValueError(
                "`apply` unscales what it is given, but `unscale_gradients` was called in this "
                "step, so the gradients would be unscaled twice. Pass unscaled gradients to "
                "`apply_unscaled`, or pass `apply` the tensors that the tape returned."
            )


def _by_identity(gradients: Sequence[Any]) -> dict[int, tf.Tensor]:
    return {id(values_of(g)): values_of(g) for g in gradients if g is not None}
