"""Tells products which of Keras's calls they are traced for, so that its batches all run alike.

Keras traces a first batch with its size, and then one graph for every other size. But whether a
product gains depends on the size. So calls whose first batches differ get traces of their
own, and within those, a shorter batch or one of unknown size takes the choices of the full one.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import threading
from collections.abc import Hashable, Iterator
from typing import Any, final

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compat import tf_traces
from tf_mixed.fit import guards

DATES = itertools.count()
_EXACT_SIZES, _MOST_SIZES = 4, 8
_ADVICE = (
    "The training step has run out of memory. `tf_mixed.autocast(model, recompute=True)` keeps far "
    "fewer activations. If you pass that already, take smaller batches or shorter inputs."
)
_NAMES = {guards.TRAIN: "training", guards.TEST: "evaluation", guards.PREDICT: "prediction"}


@dataclasses.dataclass(unsafe_hash=True)
class Occasion:
    """The calls of one function of a model that share their traces."""

    function: str
    size: int | None  # stands for their first batches. None for any size of request.
    rows: int = dataclasses.field(compare=False)  # in the first batch of the first call
    date: int = dataclasses.field(default_factory=DATES.__next__, compare=False)  # of the latest
    choices: dict[Hashable, Any] = dataclasses.field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        batches = "requests of changing sizes" if self.size is None else f"batches of {self.rows}"
        return f"{_NAMES[self.function]} on {batches}"

    def may_compile(self, is_size_known: bool) -> bool:
        """Without `jit_compile`, no request may wait for XLA because its size is new."""
        return self.function != guards.PREDICT or (is_size_known and self.size is not None)


_CURRENT = contextvars.ContextVar[Occasion | None]("occasion", default=None)


def current() -> Occasion | None:
    return _CURRENT.get()


@contextlib.contextmanager
def on(occasion: Occasion) -> Iterator[None]:
    with scopes.assigned(_CURRENT, occasion), tf_traces.traced_as(occasion):
        yield


class _Call(threading.local):
    occasion: Occasion | None = None
    has_several_batches = False


@final
class Occasions:
    """The `Guard` of one function of a model under `autocast`.

    Attributes:
        check: None, or the check's `Schedule`, which sees a batch first.
    """

    def __init__(self, function: str, is_compiled: bool) -> None:
        self.check: Any = None
        self._function, self._is_served = function, function == guards.PREDICT and not is_compiled
        self._known: dict[int | None, Occasion] = {}
        self._call = _Call()

    def begin_call(self) -> None:
        self._call.occasion, self._call.has_several_batches = None, False
        if self.check:
            self.check.begin_call()

    def expect_several_batches(self) -> None:
        self._call.has_several_batches = True

    def needs_batch(self) -> bool:
        return self._call.occasion is None or bool(self.check and self.check.needs_batch())

    @contextlib.contextmanager
    def around(self, data: Any, steps: int) -> Iterator[None]:
        self._call.occasion = occasion = self._call.occasion or self._of_first_batch(data)
        checked = self.check.around(data, steps) if self.check else contextlib.nullcontext()
        try:
            with checked, on(occasion):
                yield
        except tf.errors.ResourceExhaustedError as error:
            if self._function != guards.TRAIN:
                raise
            raise type(error)(error.node_def, error.op, f"{error.message}\n\n{_ADVICE}") from None

    def make_latest(self) -> None:
        """Has the summary describe this function's latest call, and none that came since."""
        if self._call.occasion:
            self._call.occasion.date = next(DATES)

    def _of_first_batch(self, data: Any) -> Occasion:
        rows = _rows_of(data)
        # `train_on_batch` may come with ever new sizes. Those of like magnitude then share a trace.
        is_exact = rows in self._known or len(self._known) < _EXACT_SIZES
        size: int | None = rows if is_exact else -rows.bit_length()
        if self._is_served:
            # Only a trace's own size is compiled. The first gets one, and so does work in bulk.
            is_worth_it = self._call.has_several_batches and len(self._known) < _MOST_SIZES
            size = rows if is_worth_it or rows in self._known or not self._known else None
        occasion = self._known.setdefault(size, Occasion(self._function, size, rows))
        occasion.date = next(DATES)
        return occasion


def _rows_of(data: Any) -> int:
    """On one replica."""
    spread = tf.distribute.DistributedValues
    items = (x.values[0] if isinstance(x, spread) else x for x in tf.nest.flatten(data))
    shapes = filter(None, (tuple(getattr(item, "shape", ())) for item in items))
    return max((int(shape[0] or 0) for shape in shapes), default=0)
