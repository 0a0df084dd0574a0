"""The loss whose gradients are diagnosed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.diagnosis import probe
from tf_mixed.diagnosis.batches import Batch
from tf_mixed.errors import UserError

Loss = Callable[[Batch, Any], tf.Tensor]


def own_loss(model: keras.Model) -> Loss:
    return lambda batch, outputs: model.compute_loss(batch.x, batch.y, outputs, batch.sample_weight)


def choose(model: keras.Model, loss: Any, batch: Batch, outputs: Any) -> tuple[Loss, str | None]:
    """The loss, and its name if it had to be guessed."""
    if loss is not None:
        return _summed(model, keras.losses.get(loss)), None
    compiled = getattr(model, "loss", None) is not None
    if compiled and batch.y is None:
        raise UserError("The model's loss needs targets. Pass `y` too.")
    if compiled or type(model).compute_loss is not keras.Model.compute_loss:
        return own_loss(model), None
    if batch.y is None:
        return _summed(model, lambda _, output: tf.square(output)), "the mean square of the outputs"
    targets, output = keras.tree.flatten(batch.y), probe.float_tensors(outputs)[0].numpy()
    if (
        len(targets) == 1
        and targets[0].dtype.is_integer
        and targets[0].shape != output.shape
        and output.shape[-1] > 1
    ):
        logits = not (output.min() >= 0 and np.allclose(output.sum(-1), 1, atol=1e-2))
        entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=logits)
        return _summed(model, entropy), "sparse categorical cross-entropy"
    return _summed(model, keras.losses.MeanSquaredError()), "the mean squared error"


def _summed(model: keras.Model, function: Callable[..., tf.Tensor]) -> Loss:
    def loss(batch: Batch, outputs: Any) -> tf.Tensor:
        y = batch.y
        if isinstance(y, dict) and not isinstance(outputs, dict):
            y = [y[name] for name in getattr(model, "output_names", None) or y]
        outputs = [floats.widened(output) for output in probe.float_tensors(outputs)]
        targets = [None] * len(outputs) if y is None else keras.tree.flatten(y)
        if len(targets) != len(outputs):
            raise UserError(f"The model has {len(outputs)} outputs, and `y` has {len(targets)}.")
        terms = [tf.reduce_mean(function(*pair)) for pair in zip(targets, outputs, strict=True)]
        return tf.add_n([tf.cast(tf.reduce_sum(t), tf.float32) for t in [*terms, *model.losses]])

    return loss
