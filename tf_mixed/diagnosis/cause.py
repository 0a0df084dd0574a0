"""Explains why a batch gives gradients that are not finite."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras

from tf_mixed import floats
from tf_mixed.autocasting import marking
from tf_mixed.compare import layer_names, objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.diagnosis import recording
from tf_mixed.diagnosis.recording import TensorSample
from tf_mixed.optimizers import stalls


def explain(model: keras.Model, batches: Sequence[Any], scales: Sequence[float]) -> str:
    """The cause in the first of `batches` that has one. There is a batch per local replica."""
    for data, scale in itertools.product(batches, scales):
        batch = Batch(*keras.utils.unpack_x_y_sample_weight(data))
        try:
            found = _in_data(model, batch) or _in_model(model, batch, scale)
        except Exception as error:  # a custom step need not fit `call` and `compute_loss`
            return (
                "The data is finite. The layer could not be found, because the model does not "
                f"run outside its `train_step` ({type(error).__name__})."
            )
        if found:
            return found
    return (
        "The last batch on this process gives finite gradients, so the cause lies on another "
        "rank, in an earlier batch, or in a custom `train_step`."
    )


def _in_data(model: keras.Model, batch: Batch) -> str | None:
    for name, part in zip(("inputs", "targets", "sample weights"), batch, strict=True):
        if any(TensorSample.of(tensor).not_finite for tensor in probe.float_tensors(part)):
            text = f"The cause is bad input data: the {name} hold NaN or infinity."
            if _has_finite_loss(model, batch):
                return f"{text} The loss is finite all the same. {stalls.MASKED_NAN}"
            return f"{text} Clean or drop those examples."
    return None


def _has_finite_loss(model: keras.Model, batch: Batch) -> bool:
    run = recording.record(
        model, objectives.through_call(model, objectives.own_loss(model)), batch, []
    )
    losses = [sample for point, sample in run.points.items() if point.what == "loss"]
    return bool(losses) and not any(sample.not_finite for sample in losses)


def _in_model(model: keras.Model, batch: Batch, scale: float) -> str | None:
    objective = objectives.through_call(model, objectives.own_loss(model))
    run = recording.record(model, objective, batch, [scale])
    paths = layer_names.paths_with_model(model)
    points = [p for p in run.points if p.layer is not model or p.what != "output"]
    bad = [point for point in points if run.points[point].not_finite]

    if first := next((p for p in bad if p.what == "output" and not p.backward), None):
        own = [p for p in points[: points.index(first)] if p.layer is first.layer]
        own = list(itertools.dropwhile(lambda p: p.what == "output", reversed(own)))
        inputs = itertools.takewhile(lambda p: p.what == "input", own)  # those of this call
        is_at_input = any(point in bad for point in inputs)
        return _at_layer(model, batch, paths[first.layer], is_at_input)
    if any(point.what == "loss" for point in bad):
        called = [paths[p.layer] for p in points if p.what == "output" and not p.backward]
        last = f", after layer '{called[-1]}'" if called else ""
        return (
            f"The cause is an overflow in the forward pass, in the loss{last}. Compute the loss "
            "in float32, and look in it for a logarithm of zero or a division by zero."
        )
    if run.error is not None:
        raise run.error
    if not any(point.what == "weights" for point in bad):
        return None
    first = next(point for point in bad if point.backward)
    where = "just after" if first.what == "output" else "in"
    return (
        f"The cause is an overflow in the backward pass, {where} layer '{paths[first.layer]}', at "
        f"a loss scale of 2**{math.log2(scale):.0f}. A dynamic scale comes down by itself; lower "
        "a fixed one. If no scale helps, look there for an infinite slope, as in `sqrt` of zero."
    )


def _at_layer(model: keras.Model, batch: Batch, path: str, is_at_input: bool) -> str:
    """For the first layer whose output is not finite."""
    if marking.is_on(model):
        return (
            f"The forward pass gives NaN or infinity at layer '{path}'. Under `autocast` no "
            "product overflows, so float32 would too: check the weights, and lower the learning "
            "rate."
        )
    largest = max((TensorSample.of(t).largest for t in probe.float_tensors(batch.x)), default=0)
    if is_at_input and largest > floats.FLOAT16_MAX:
        return (
            f"The cause is bad input data: the inputs reach {largest:.3g}, beyond float16's "
            f"65504, and overflow on entering layer '{path}'. Normalize them."
        )
    where = "input" if is_at_input else "output"
    return (
        f"The cause is an overflow in the forward pass, at the {where} "
        f"of layer '{path}'. No loss scale cures that: keep the layer in float32, for example "
        "with `tf_mixed.to_mixed(model, sample=x)`, or lower the learning rate."
    )
