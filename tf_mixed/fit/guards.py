"""Lets a feature see a batch before a model trains on it, evaluates it or predicts from it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Protocol, final

import tensorflow as tf

TRAIN, TEST, PREDICT = "train_function", "test_function", "predict_function"


class Guard(Protocol):
    """Stands before one of those three functions of a model, for as long as that lasts."""

    def begin_call(self) -> None:
        """A call of `fit`, `evaluate`, `predict` or one of their forms for a batch begins."""

    def needs_batch(self) -> bool:
        """Whether the next step must run within `around`."""

    def around(self, data: Any) -> contextlib.AbstractContextManager[None]:
        """Goes around some steps, and gets the data of the first."""

    def count(self, steps: int) -> None: ...


@final
class GuardedFunction:
    """Stands in for the test or the predict function. The runner serves the train function."""

    def __init__(self, function: Callable[[Any], Any], steps: int, guard: Guard) -> None:
        self.function, self._steps, self.guard = function, steps, guard

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("function"), name)

    def __call__(self, batches: Any) -> Any:
        """Keras gives the test function an iterator, and the predict function a list."""
        if not tf.executing_eagerly():
            return self.function(batches)
        if not self.guard.needs_batch():
            result = self.function(batches)
        elif isinstance(batches, list):
            with self.guard.around(batches[0]):
                result = self.function(batches)
        else:
            first = next(batches)
            with self.guard.around(first):
                result = self.function(itertools.chain([first], batches))
        self.guard.count(len(batches) if isinstance(batches, list) else self._steps)
        return result
