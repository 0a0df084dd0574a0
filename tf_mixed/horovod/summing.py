"""Tells whether a metric's state is a sum over examples, so that the ranks' states add up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.compat import keras_models

_ROWS = 4
_STARTS = (0, 64, -64)  # a minimum moves only from above, and a maximum only from below


def holds_sums(metric: keras.Metric, model: keras.Model) -> bool:
    """Keras's own metrics do. Any other is tried: an update must add the same to every state."""
    if not metric.variables or _is_of_keras(type(metric)):
        return True
    for arguments in _made_up_arguments(metric, model):
        with contextlib.suppress(Exception):  # they do not fit this metric
            first, *others = (_increment(metric, arguments, start) for start in _STARTS)
            if np.isfinite(first).all() and np.any([first, *others]):
                return bool(np.allclose(others, first, 1e-4, 1e-3))
    return any(map(_is_of_keras, type(metric).__mro__))


def _is_of_keras(kind: type) -> bool:
    is_metric = issubclass(kind, keras.Metric) and kind is not keras.Metric
    return is_metric and kind.__module__.startswith("keras.")


def _increment(metric: keras.Metric, arguments: list[tf.Tensor], start: int) -> np.ndarray:
    state = [(variable, tf.fill(variable.shape, start)) for variable in metric.variables]
    with keras.StatelessScope([(variable, tf.cast(x, variable.dtype)) for variable, x in state]):
        metric.update_state(*arguments)
        return np.concatenate([np.ravel(tf.convert_to_tensor(v)) - start for v, _ in state])


def _made_up_arguments(metric: keras.Metric, model: keras.Model) -> Iterator[list[tf.Tensor]]:
    """Targets and predictions in the shapes of the model's outputs, and then in common ones."""
    random = np.random.default_rng(0)
    outputs = model.outputs if keras_models.symbolic_inputs(model) else []
    shapes = [tuple(size or _ROWS for size in output.shape) for output in outputs]
    widths = {1, 2, *(size for variable in metric.variables for size in variable.shape)}
    shapes += [(*[_ROWS] * axes, width) for axes in (1, 2, 3, 4) for width in sorted(widths)]
    for shape in shapes:
        prediction = tf.constant(random.random(shape), "float32")
        for of_target in (shape, shape[:-1]):
            yield [tf.constant(random.integers(0, 2, of_target), "float32"), prediction]
        yield [prediction]
