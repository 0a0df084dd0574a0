"""`autocast`'s `sample`: reads a bounded amount of it, and checks the model on that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting.check.product_check import Checker
from tf_mixed.autocasting.check.product_search import Fault
from tf_mixed.compare import batches, objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, keras_models
from tf_mixed.errors import UserError

_FIRST_ROWS, _MOST_ROWS, _MOST_BATCHES = 8, 256, 8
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
        probe.first_outputs(model, x)
    except (TypeError, ValueError, AttributeError, tf.errors.OpError):
        return False
    return True


def check(model: keras.Layer, data: list[Batch] | Batch, first: Batch) -> list[Fault]:
    checker = Checker(model)
    chosen = itertools.chain([first], _further(checker, data, first))
    return checker.check_all(_objective(model, first), chosen, math.inf, with_inference=True)


def _objective(model: keras.Layer, batch: Batch) -> objectives.Objective:
    has_loss = batch.y is not None and keras_models.compiled_with(model, "loss") is not None
    if has_loss:
        return objectives.of_training(model)
    return objectives.through_call(model, objectives.added_losses(model))


def _further(checker: Checker, data: list[Batch] | Batch, first: Batch) -> Iterator[Batch]:
    """As many more examples as are cheap, by the run on the first. They span the arrays."""
    assert checker.latest is not None
    run, model = checker.latest, checker.model
    share = min(_MOST_TERMS / max(run.terms, 1), _MOST_BYTES / max(run.result_bytes, 1))
    most = min(int(share * checker.examples), _MOST_ROWS)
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
