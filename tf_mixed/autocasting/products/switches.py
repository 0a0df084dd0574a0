"""Products whose type is chosen when their graph runs, so that one graph serves a whole search.

Each branches on its *share*, one entry of a vector that the graph is given:

    0           the float32 product
    1           the float16 product, with the scales that a step would measure
    any other   the float32 product, plus that share of the float16 one's error

The branches are traced for operands of any size, so like products have them in common. That also
serves Keras's steps on a CPU without XLA: each product is one op to trace, and not a hundred.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.graph import self_scaled

Product = Callable[..., tf.Tensor]  # of a call's inputs

_SHARES = contextvars.ContextVar[tuple[tf.Tensor, tf.Tensor]]("shares")  # after their branches
_BRANCHES: dict[str, list[Any]] = {}
_LOCK = threading.Lock()
_KEPT_WHOLE = {"_noinline": True}  # or Grappler would copy a branch to each of its calls


@dataclasses.dataclass(frozen=True)
class Switch:
    """Stands in for a type. A product's number is even, and those of its gradient have the next."""

    number: int  # of its share

    @property
    def name(self) -> str:
        return str(self.number)


ALWAYS_NARROW = Switch(-1)  # it has no share, and nor has its gradient
Precision: TypeAlias = tf.DType | Switch


def precision_named(name: str, of_gradient: bool = False) -> Precision:
    return Switch(int(name) | of_gradient) if name.lstrip("-").isdigit() else tf.as_dtype(name)


def set_by(shares: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    branches = tf.where(shares == 0, 0, tf.where(shares == 1, 1, 2))
    return scopes.assigned(_SHARES, (branches, shares))


def either(
    switch: Switch, wide: Product, narrow: Product, inputs: Sequence[tf.Tensor], key: object
) -> tf.Tensor:
    """The result, of unknown shape. The text of `key` must tell such pairs of products apart."""
    are_sizes = [x.dtype == tf.int32 for x in inputs]
    given = [_as_shape(x) if is_sizes else x for x, is_sizes in zip(inputs, are_sizes, strict=True)]
    specs = [
        tf.TensorSpec([None] * x.shape.rank if x.dtype == tf.float32 else x.shape, x.dtype)
        for x in given
    ]
    with _LOCK, tf.init_scope():
        if (text := repr((key, specs))) not in _BRANCHES:
            # In a new context, the branches know nothing of the model that first needs them.
            _BRANCHES[text] = contextvars.Context().run(_traced, wide, narrow, specs, are_sizes)
    if switch == ALWAYS_NARROW:  # it ignores its share. For a constant one, Grappler would copy it.
        rounded = _BRANCHES[text][1]
        return tf.raw_ops.PartitionedCall(args=[given[0], *given], Tout=[tf.float32], f=rounded)[0]
    number = tf.constant(switch.number)
    index, share = (tf.raw_ops.Gather(params=x, indices=number) for x in _SHARES.get())
    # `tf.switch_case` would trace the branches anew, and have them copied into the graph.
    return tf.raw_ops.StatelessCase(
        branch_index=index, input=[share, *given], Tout=[tf.float32], branches=_BRANCHES[text]
    )[0]


def _as_shape(sizes: tf.Tensor) -> tf.Tensor:
    """An empty tensor. This op would hand a card's branch an int32 one in the wrong memory."""
    return tf.zeros([*tf.unstack(sizes), 0])


def _traced(
    wide: Product, narrow: Product, specs: list[tf.TensorSpec], are_sizes: list[bool]
) -> list[Any]:
    def trace(function: Product) -> Any:
        def named(*arguments: tf.Tensor) -> tf.Tensor:
            with tf.name_scope(self_scaled.SELF_SCALED):
                return function(*arguments)

        traceable = tf.function(named, autograph=False, experimental_attributes=_KEPT_WHOLE)
        return traceable.get_concrete_function(tf.TensorSpec(None), *specs)

    def inputs(given: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(given, are_sizes, strict=True)
        return [tf.shape(x)[:-1] if is_sizes else x for x, is_sizes in pairs]

    exact = trace(lambda share, *given: wide(*inputs(given)))
    rounded = trace(lambda share, *given: narrow(*inputs(given)))
    mixed = trace(lambda s, *x: (value := exact(s, *x)) + s * (rounded(s, *x) - value))
    return [exact, rounded, mixed]
