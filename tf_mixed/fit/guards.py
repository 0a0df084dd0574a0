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

    def expect_several_batches(self) -> None:
        """The call that has just begun is a `predict` on more than one batch."""

    def needs_batch(self) -> bool:
        """Whether the next `around` must get data."""

    def around(self, data: Any, steps: int) -> contextlib.AbstractContextManager[None]:
        """Goes around some steps. It gets the data of the first, or None if it needs none."""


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
        first, steps = None, self._steps
        if isinstance(batches, list):
            first, steps = batches[0], len(batches)
        elif self.guard.needs_batch():
            batches = itertools.chain([first := next(batches)], batches)
        with self.guard.around(first, steps):
            return self.function(batches)
