"""Sets a model under `autocast` beside float32 on one batch, and moves the products to blame."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import messages, subjects
from tf_mixed.autocasting.check.search import Comparison, Fault
from tf_mixed.autocasting.check.subjects import Subject
from tf_mixed.autocasting.check.trial import Run, SubjectTrace, Trial
from tf_mixed.compare import batches, probe, sampling
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers

# An uncompiled float32 pass holds more memory than a compiled float16 step. So a batch is cut if
# its products' results pass these bytes.
_MOST_BYTES, _CUT = 2**27, 8
_MOST_BYTES_OF_PART, _MOST_TOKENS = 2**30, 256  # if it then still passes those, so are its texts
_ROWS_FOR_STATISTICS = 4  # with fewer, batch normalization may hide any error
_MOST_GRAPHS = 4
_STATISTICS_FIT = 4.0  # how much larger the values may be in inference than in training


class IncomparableError(RuntimeError):
    """No subject could be run. Its text is the first one's reason."""


class _Traced(NamedTuple):
    trial: Trial
    rows: int  # that it runs
    whole: SubjectTrace  # of the batch that it was made for, which may have more
    whole_rows: int
    is_shortened: bool = False


@final
class Checker:
    """Checks one model any number of times, and keeps its graphs from one check to the next.

    `is_compiled` is as for a `Trial`. In doubt it is true, since more entries then share a scale.

    Attributes:
        latest: The trace of the latest whole batch.
    """

    def __init__(self, model: keras.Layer, is_compiled: bool = True) -> None:
        self.model, self._is_compiled = model, is_compiled
        self.latest: SubjectTrace | None = None
        self._traced: dict[Hashable, _Traced] = {}
        self._draws = np.random.default_rng(0)
        self._largest = 0.0  # of the values in the latest run in training
        # In that run. An update may stand in a branch that is not taken.
        self._has_gradients = False

    def check(self, choices: Sequence[Subject], batch: Batch) -> list[Fault]:
        """Compares the first subject that can be. A step that shows no gradient needs a second."""
        faults: list[Fault] = []
        reasons: list[str] = []
        for subject in choices:
            try:
                faults += self._compare(subject, batch)
            except Exception as error:  # if the real step fails too, it raises a clearer one
                reasons.append(messages.of_error(error))
                continue
            if not subject.is_training or self._has_gradients:
                break
        if len(reasons) == len(choices):
            raise IncomparableError(next(iter(reasons), "it has no `call`"))
        return faults

    def check_inference(self, data: Batch) -> list[Fault]:
        """Follows a check of training, for the sake of direct calls and exports."""
        layers = keras_layers.all_layers(self.model)
        if not (probe.has_call(self.model) and any(map(keras_layers.depends_on_training, layers))):
            return []
        has_statistics = any(map(keras_layers.own_statistics, layers))
        with contextlib.suppress(Exception):  # a model need not run outside its step
            traced, part = self._fitted(subjects.of_inference(self.model), data)
            comparison = Comparison(traced.trial, part, False, " in inference")
            # Statistics that have not been learned yet blow the values up, in float32 too.
            is_blown_up = _largest(comparison.exact) > _STATISTICS_FIT * self._largest
            if not (has_statistics and is_blown_up):
                return self._search(traced, comparison)
        return []

    def _compare(self, subject: Subject, batch: Batch) -> list[Fault]:
        traced, part = self._fitted(subject, batch)
        self.latest, backward = traced.whole, subject.is_training
        self._has_gradients = True
        if not traced.trial.trace.products:
            return []
        try:
            return self._search(traced, self._comparison(traced.trial, part, backward))
        except tf.errors.ResourceExhaustedError:
            backward = False  # the exception holds tensors, so try again only after it is gone
        except tf.errors.InvalidArgumentError:
            if part is batch:
                raise
            traced, part = self._whole(subject, batch), batch  # the model ties its rows together
        return self._search(traced, self._comparison(traced.trial, part, backward))

    def _comparison(self, trial: Trial, batch: Batch, backward: bool) -> Comparison:
        comparison = Comparison(trial, batch, backward)
        exact = comparison.exact
        if any(map(_has_nan, (*exact.outputs, *exact.losses.values(), *exact.gradients.values()))):
            comparison = Comparison(trial, batches.filled(batch), backward)
        self._largest = _largest(comparison.exact)
        self._has_gradients = not backward or any(map(np.any, comparison.exact.gradients.values()))
        return comparison

    def _search(self, traced: _Traced, comparison: Comparison) -> list[Fault]:
        """The faults of what really runs in float16 on this batch.

        A product that is too small to gain may run so on a larger batch, before the next check.
        If it would do harm there, it moves as well. That changes no result, and so is no fault.
        """
        products, faults = list(traced.trial.trace.products), []
        gaining = [product for product in products if product in traced.whole.gaining]
        if gaining and (fault := comparison.search(gaining)):
            faults.append(fault)
        moved = [product for fault in faults for product in fault.products]
        rest = [product for product in products if product not in moved]
        if len(gaining) < len(products) and (fault := comparison.search(rest)):
            moved += [product for product in fault.products if product not in gaining]
        marking.keep_in_float32(moved)
        return faults

    def _fitted(self, subject: Subject, batch: Batch) -> tuple[_Traced, Batch]:
        """A trial, and as many rows of the batch as it takes. Those of a short batch repeat."""
        has_rows = batches.has_free_rows(self.model, batch)
        if known := self._traced.get(subject.key):
            is_covered = has_rows and batch.size <= known.whole_rows
            part = self._rows(batch, known.rows) if is_covered else batch
            part = batches.shortened(part, _MOST_TOKENS) if known.is_shortened else part
            if known.trial.serves(part):
                return known, part
        traced = self._whole(subject, batch)
        fewest = _ROWS_FOR_STATISTICS if subject.is_training and _normalizes(self.model) else 1
        is_large, part = traced.whole.result_bytes > _MOST_BYTES, batch
        if has_rows and batch.size > fewest and is_large:
            rows = self._rows(batch, max(batch.size // _CUT, fewest))
            traced, part = self._on_part(subject, traced, rows, rows=rows.size) or (traced, part)
        is_large = traced.trial.trace.result_bytes > _MOST_BYTES_OF_PART
        if is_large and (short := batches.shortened(part, _MOST_TOKENS)) is not part:
            return self._on_part(subject, traced, short, is_shortened=True) or (traced, part)
        return traced, part

    def _on_part(
        self, subject: Subject, traced: _Traced, part: Batch, /, **how: Any
    ) -> tuple[_Traced, Batch] | None:
        """None if the model ties its rows together, or has a fixed length."""
        with contextlib.suppress(ValueError, AssertionError):
            trial = Trial(self.model, subject, part, self._is_compiled)
            self._traced[subject.key] = traced._replace(trial=trial, **how)
            return self._traced[subject.key], part
        return None

    def _whole(self, subject: Subject, batch: Batch) -> _Traced:
        if len(self._traced) > _MOST_GRAPHS:  # a loop passes a new function each time
            self._traced.clear()
        trial = Trial(self.model, subject, batch, self._is_compiled)
        self._traced[subject.key] = _Traced(trial, batch.size, trial.trace, batch.size)
        return self._traced[subject.key]

    def _rows(self, batch: Batch, count: int) -> Batch:
        if count == batch.size:
            return batch
        rows = np.resize(self._draws.permutation(batch.size), count)
        return batches.rows_of(batch, np.sort(rows))


def _normalizes(model: keras.Layer) -> bool:
    layers = keras_layers.all_layers(model)
    return any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in layers)


def _largest(run: Run) -> float:
    return max(map(sampling.rms, run.path), default=0.0)


def _has_nan(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())
