"""`autocast`'s `sample`: reads a bounded amount of it, and checks the model on that."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting import marking, occasions
from tf_mixed.autocasting.check import messages, subjects
from tf_mixed.autocasting.check.checker import Checker, IncomparableError
from tf_mixed.compare import batches, isolated, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, keras_models, tf_xla
from tf_mixed.errors import UserError
from tf_mixed.fit import guards

_FIRST_ROWS, _MOST_ROWS, _MOST_BATCHES = 8, 256, 8
_OF_FIT = 32  # its default batch size
_MOST_TERMS, _MOST_BYTES = 5 * 10**10, 2**27  # in the products of all further examples


def read(model: keras.Layer, sample: Any) -> list[Batch] | Batch:
    """The first batches of a stream, or else all the arrays, which are not copied."""
    if batches.is_stream(sample):
        return batches.first_batches(model, sample, None, 1, _MOST_BATCHES)
    arrays = batches.as_arrays(sample)
    return Batch(*arrays) if _has_targets(model, arrays) else Batch(arrays)


def _has_targets(model: keras.Layer, sample: Any) -> bool:
    """A tuple is the model's inputs, unless the model takes fewer."""
    if not (isinstance(sample, tuple) and len(sample) in (2, 3)):
        return False
    is_unbuilt = isinstance(model, keras.Sequential) and not model.built
    is_raw = keras_layers.preprocessor_of(model) is not None and not isinstance(sample[0], dict)
    if is_unbuilt or is_raw:
        return True
    if inputs := keras_models.symbolic_inputs(model):
        return len(keras.tree.flatten(sample[0])) == len(inputs)
    return not _runs_on(model, first_batch(model, Batch(sample)).x)


def first_batch(model: keras.Layer, data: list[Batch] | Batch) -> Batch:
    """Arrays stay whole if the model ties their rows together, as one for graphs does."""
    if not isinstance(data, Batch):
        return data[0]
    if not data.size:
        raise UserError(
            "The data is empty, or holds no array. Pass arrays with at least one row, or a dataset."
        )
    rows = batches.fixed_size(model) or _FIRST_ROWS
    if rows < data.size and batches.has_rows(data) and not batches.has_square(data):
        part = batches.checked(model, batches.rows_of(data, np.arange(rows)))
        if not model.built or _runs_on(model, part.x):
            return part
    return batches.checked(model, data)


def _runs_on(model: keras.Layer, x: Any) -> bool:
    try:
        with contextlib.suppress(isolated.EffectError):
            probe.first_outputs(model, x)()
    except (TypeError, ValueError, AttributeError, tf.errors.OpError):
        return False
    return True


def check(model: keras.Layer, data: list[Batch] | Batch, first: Batch) -> str:
    """Returns what to tell the user, if anything."""
    checker, faults = Checker(model), []
    has_loss = first.y is not None and keras_models.compiled_with(model, "loss") is not None
    choices = subjects.of_training(model) if has_loss else [subjects.without_targets(model)]
    try:
        for batch in map(
            subjects.as_step_data, itertools.chain([first], _further(checker, data, first))
        ):
            faults += checker.check(choices, batch) + checker.check_inference(batch)
    except IncomparableError as error:
        probe.first_outputs(model, first.x)  # raises if the sample does not fit the model
        marking.leave_in_float32(model)
        return messages.of_failure(str(error))
    return messages.of_faults(model, faults)


def trace_for_summary(model: keras.Layer, data: list[Batch] | Batch, first: Batch) -> None:
    """Has the summary show how the model would train on such data."""
    if isinstance(data, Batch) and first.size < data.size and not batches.fixed_size(model):
        first = batches.checked(model, batches.rows_of(data, np.arange(min(data.size, _OF_FIT))))

    def call(x: Any) -> Any:
        with tf.GradientTape():
            return model(x, training=True)

    # On a GPU, `compile` will choose XLA for most models.
    is_plain = isinstance(model, keras.Model) and model.compiled and not model.jit_compile
    with occasions.on(occasions.Occasion(guards.TRAIN, first.size, first.size)):
        with contextlib.suppress(Exception):
            with contextlib.nullcontext() if is_plain else tf_xla.compiled_later():
                probe.traced(model, call, first.x)
            return
        probe.trace_or_run(model, first.x, training=True)


def _further(checker: Checker, data: list[Batch] | Batch, first: Batch) -> Iterator[Batch]:
    """As many more examples as are cheap, by the trace of the first. They span the arrays."""
    assert checker.latest is not None
    trace, model = checker.latest, checker.model
    share = min(_MOST_TERMS / max(trace.terms, 1), _MOST_BYTES / max(trace.result_bytes, 1))
    most = min(int(share * first.size), _MOST_ROWS)
    if not isinstance(data, Batch):
        yield from data[1 : 1 + most // max(first.size, 1)]
    elif size := batches.fixed_size(model):
        starts = range(size, data.size - size + 1, size)[: min(most // size, _MOST_BATCHES)]
        yield from (
            batches.checked(model, batches.rows_of(data, np.r_[i : i + size])) for i in starts
        )
    elif first.size < data.size and most:
        rows = np.unique(np.linspace(data.size - 1, first.size, most).round().astype(int))
        # The first rows fill it up, since statistics of a very small batch magnify any error.
        rows = np.r_[: max(first.size - len(rows), 0), rows]
        yield batches.checked(model, batches.rows_of(data, rows))
