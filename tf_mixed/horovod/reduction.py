"""Horovod's side of the optimizers' reduction seam."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as raw
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.horovod import collectives, naming, split
from tf_mixed.horovod.exchange import Exchange
from tf_mixed.optimizers import guard
from tf_mixed.optimizers.gradients import Gradient, map_present
from tf_mixed.optimizers.notes import Note
from tf_mixed.optimizers.reduction import Finish


class OverRanks:
    """Reduces every `passes`-th call. Without `exchange`, a tape has reduced the gradients."""

    def __init__(self, exchange: Exchange | None, passes: int = 1, average: bool = False) -> None:
        self.exchange, self.passes = exchange, passes
        self._window = _Window(passes, average) if passes > 1 else None

    @functools.cached_property
    def _name(self) -> str:
        return naming.new_prefix("optimizer")

    def __call__(
        self,
        gradients: list[Gradient | None],
        variables: Sequence[Any],
        observation: tf.Tensor,
        finish: Finish,
    ) -> None:
        _check_supported(variables)

        def reduce(true: list[Any], seen: tf.Tensor) -> None:
            if raw.size() > 1:
                seen = collectives.maximum(seen, f"{self._name}_observation")
            if self.exchange is not None:
                true = self.exchange(true, variables, self._name)
            finish(map_present(Gradient, true), seen)

        rest = functools.partial(self._window.add, variables, reduce) if self._window else reduce
        split.run_or_hold(rest, map_present(Gradient.true, gradients), observation)


def _check_supported(variables: Sequence[Any]) -> None:
    if tf.distribute.has_strategy():
        raise ValueError("Horovod and `tf.distribute` would both reduce the gradients. Use one.")
    if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
        raise ValueError(
            "tf_mixed.horovod does not support variables with `overwrite_with_gradient`, as in "
            "float8 training."
        )


class _Window:
    """Sums this rank's true gradients over some calls. One bad call spoils the whole window."""

    def __init__(self, passes: int, average: bool) -> None:
        self.passes, self.divisor = passes, passes if average else 1
        self.count = Note()
        self.seen: Note | None = None
        self.sums: dict[int, Note] = {}

    def add(
        self,
        variables: Sequence[Any],
        reduce: Callable[[list[Any], tf.Tensor], None],
        gradients: list[Any],
        observation: tf.Tensor,
    ) -> None:
        seen = self.seen = self.seen or Note(*observation.shape)
        pairs = zip(gradients, variables, strict=True)
        sums = [None if gradient is None else self._sum_of(v) for gradient, v in pairs]
        dense = map_present(tf.convert_to_tensor, gradients)

        def accumulate() -> None:
            for total, gradient in zip(sums, dense, strict=True):
                if total is not None:
                    total.write(total.read() + gradient)
            seen.raise_to(observation)
            self.count.write((self.count.read() + 1) % self.passes)

        def close() -> None:
            reduce(map_present(lambda total: total.take() / self.divisor, sums), seen.take())

        guard.run_compiled_if_possible(accumulate)
        # Every rank counts alike, so all of them enter this branch together.
        guard.by_conditional(tf.equal(self.count.read(), 0), close)

    def _sum_of(self, variable: Any) -> Note:
        key = id(floats.backend_value(variable))
        if key not in self.sums:
            dtype = tf.float64 if variable.dtype == "float64" else tf.float32
            self.sums[key] = Note(*variable.shape, dtype=dtype)
        return self.sums[key]
