"""What the check compares. Each subject runs a model on a batch, and tells a trial its results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.compare import objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, keras_models, tf_functions


class Notes(Protocol):
    """The outputs of the layers are noted without being told."""

    def output(self, structure: Any) -> None: ...

    def loss(self, name: str, value: Any) -> None: ...

    def gradient(self, weight: Any, value: Any) -> None: ...


class Subject(NamedTuple):
    key: Hashable  # a trace serves every subject with this key
    run: Callable[[Batch, Notes], None]
    is_training: bool


def of_loss(model: keras.Layer, key: Hashable, compute: Callable[[Batch], Any]) -> Subject:
    """`compute` returns a loss or several. Their sum takes one backward pass, as cuDNN demands."""

    def run(batch: Batch, notes: Notes) -> None:
        with tf.GradientTape() as tape:
            losses = [tf.reduce_sum(floats.widened(x)) for x in probe.float_tensors(compute(batch))]
        for number, loss in enumerate(losses, 1):
            notes.loss("the loss" if len(losses) == 1 else f"loss {number}", loss)
        _note_added_losses(model, notes)
        weights = objectives.weights_of(model)
        for pair in zip(weights, tape.gradient(losses, weights) if losses else (), strict=False):
            notes.gradient(*pair)

    return Subject(key, run, True)


def of_training(model: keras.Model) -> list[Subject]:
    """For a batch whose `x` is the data of a step. The most faithful comes first."""

    def compiled_loss(data: Batch) -> tf.Tensor:
        batch = unpacked(data)
        return objectives.own_loss(model)(batch, model(batch.x, training=True))

    of_call = [of_loss(model, "loss", compiled_loss), without_targets(model)]
    is_own = keras_models.has_own_step(model, "train_step")
    return [_of_step(model, "train_step")] * is_own + of_call * probe.has_call(model)


def without_targets(model: keras.Layer) -> Subject:
    def added_losses(data: Batch) -> tf.Tensor:
        model(unpacked(data).x, training=True)
        return tf.add_n([0.0, *(tf.reduce_sum(floats.widened(x)) for x in model.losses)])

    return of_loss(model, "added losses", added_losses)


def of_evaluation(model: keras.Model) -> list[Subject]:
    def run(data: Batch, notes: Notes) -> None:
        batch = unpacked(data)
        notes.output(outputs := model(batch.x, training=False))
        notes.loss("the loss", keras_models.loss_in_evaluation(model, outputs, *batch))

    of_call = [Subject("evaluation", run, False), of_inference(model)]
    is_own = keras_models.has_own_step(model, "test_step")
    return [_of_step(model, "test_step")] * is_own + of_call * probe.has_call(model)


def of_prediction(model: keras.Model) -> list[Subject]:
    is_own = keras_models.has_own_step(model, "predict_step")
    return [_of_step(model, "predict_step")] * is_own + [of_inference(model)]


def of_inference(model: keras.Layer) -> Subject:
    def run(data: Batch, notes: Notes) -> None:
        notes.output(model(unpacked(data).x, training=False))

    return Subject("inference", run, False)


def as_step_data(batch: Batch) -> Batch:
    return Batch((batch.x,) if batch.y is None else keras.utils.pack_x_y_sample_weight(*batch))


def unpacked(data: Batch) -> Batch:
    return Batch(*keras.utils.unpack_x_y_sample_weight(data.x))


def _of_step(model: keras.Model, name: str) -> Subject:
    is_training = name == "train_step"

    def run(data: Batch, notes: Notes) -> None:
        if name == "predict_step":
            notes.output(tf_functions.call_traced(model.predict_step, data.x))
            return
        for variable in model.metrics_variables:  # a copy, so that the logs are this batch's
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        with _gradients_caught(model, notes) if is_training else contextlib.nullcontext():
            logs = tf_functions.call_traced(getattr(model, name), data.x)
        for key, value in logs.items() if isinstance(logs, dict) else ():
            if "loss" in str(key):
                notes.loss("the loss" if key == "loss" else f"the log {key!r}", value)

    return Subject(name, run, is_training)


def _gradients_caught(model: keras.Model, notes: Notes) -> contextlib.AbstractContextManager[None]:
    def apply(gradients: Any, weights: Any = None) -> None:
        for pair in zip(weights or model.trainable_weights, gradients, strict=False):
            notes.gradient(*pair)

    return objectives.optimizers_idle(model, apply)


def _note_added_losses(model: keras.Layer, notes: Notes) -> None:
    """A small one would hide in the sum. Those of a nested function are out of reach."""
    graph = tf.compat.v1.get_default_graph()
    added = [x for layer in keras_layers.all_layers(model) for x in keras_layers.own_losses(layer)]
    own = [x for x in added if getattr(x, "graph", None) is graph]
    for number, loss in enumerate(own, 1):
        notes.loss("the added loss" if len(own) == 1 else f"added loss {number}", loss)
