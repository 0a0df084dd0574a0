"""Keeps a trace from leaving its own tensors in a model, whose eager code could not use them."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_mixed.compat import keras_layers

_CONTAINERS = (list, dict, collections.deque)


@contextlib.contextmanager
def taken_back(model: keras.Layer) -> Iterator[None]:
    """Restores each attribute of a layer or a metric that has got one, such as its added losses."""
    owners = [*keras_layers.all_layers(model), *keras_layers.all_metrics(model)]
    before = [(vars(x), {name: (v, _items(v)) for name, v in vars(x).items()}) for x in owners]
    try:
        yield
    finally:
        for attributes, earlier in before:
            for name in [name for name, value in attributes.items() if _has_symbolic(value)]:
                if name in earlier:
                    attributes[name] = _refilled(*earlier[name])
                else:
                    del attributes[name]
        # The trace may have been the first to use a metric.
        for metric in keras_layers.all_metrics(model):
            if _has_symbolic(vars(metric)):
                metric.reset_state()


def _items(value: Any) -> list[Any] | None:
    # `isinstance` would ask the value for its class, and so wake a lazy proxy.
    if not issubclass(type(value), _CONTAINERS):
        return None
    return list(value.items() if issubclass(type(value), dict) else value)


def _has_symbolic(value: Any) -> bool:
    if issubclass(type(value), (tuple, *_CONTAINERS)):
        return any(map(_has_symbolic, value.values() if issubclass(type(value), dict) else value))
    return issubclass(type(value), tf.Tensor) and tf.is_symbolic_tensor(value)


def _refilled(value: Any, items: list[Any] | None) -> Any:
    if items is not None:
        value.clear()
        (value.update if issubclass(type(value), dict) else value.extend)(items)
    return value
