"""The interface by which a step's products are offered scales from earlier steps."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Protocol

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compat import tf_graphs
from tf_mixed.graph.axes import Axes
from tf_mixed.graph.call import Call


class DelayedScales(Protocol):
    """Serves one traced step. It declines a product by returning None, and that is measured."""

    graph: tf.Graph
    can_refuse: bool  # False for a step that cannot be retaken, and so measures all products

    def next_number(self) -> int:
        """Products that stay in float32 take one too, so that no number depends on a shape."""

    def narrows_anew(self, number: int) -> bool:
        """Whether a product's gradient is measured, and takes nothing from the forward pass."""

    def takes_doubt(self, number: int, doubt: tf.Tensor) -> bool:
        """Whether it will refuse the step for a measured product, which then need not branch."""

    def forward(self, number: int, call: Call, axes: Axes) -> tuple[tf.Tensor, tf.Tensor] | None:
        """The float16 product and its float32 result."""

    def backward(
        self, number: int, call: Call, axes: Axes, upstream: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        """As `forward`, for a product in the gradient of the one with this number."""

    def times_stored(
        self,
        number: int,
        call: Call,
        axes: Axes,
        run: Callable[[Call, Sequence[tf.Tensor]], tf.Tensor],
        factor: tf.Tensor | None,
        is_gradient: bool,
    ) -> tf.Tensor | None:
        """The float32 result for data and a float16 weight, times `factor`."""


_CURRENT = contextvars.ContextVar[DelayedScales | None]("delayed_scales", default=None)


def offered(scales: DelayedScales) -> contextlib.AbstractContextManager[None]:
    return scopes.assigned(_CURRENT, scales)


def current() -> DelayedScales | None:
    """Those of the step being traced. A loop or a function inside the step has none."""
    scales = _CURRENT.get()
    return scales if scales and scales.graph is tf_graphs.current_graph() else None
