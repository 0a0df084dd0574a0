"""Turns the ranks' logs into those of all their data, by adding up the states of their metrics.

A mean of the ranks' results is not that: their shards differ in size, and a root or a ratio is not
linear. Keras's own metrics hold sums. So does any other whose result stays the same when its state
is doubled, as that of a ratio of sums does.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_mixed import internals
from tf_mixed.horovod.team import Team

Values = dict[str, np.ndarray]
_FACTORS = (16, 32)  # so that a count less one does not show


class Snapshot(NamedTuple):
    """Of one rank's metrics, at the end of a pass over its data."""

    results: Values
    state: list[np.ndarray]

    @classmethod
    def of(cls, model: keras.Model) -> Snapshot:
        state = [variable.numpy() for variable in model.metrics_variables]
        return cls(_results_at(model, state), state)


def combined(
    model: keras.Model, logs: dict[str, Any], snapshots: dict[str, Snapshot], team: Team
) -> dict[str, Any]:
    """A collective. `snapshots` has one for each prefix of the logs' names, such as "val_".

    A log that is no metric's result is averaged over the ranks that have it.
    """
    ranks = list(team.gather((_numbers(logs), snapshots), "logs").values())
    names = {name: None for theirs, _ in ranks for name in theirs}
    values = {n: np.mean([theirs[n] for theirs, _ in ranks if n in theirs], axis=0) for n in names}

    of_metrics, own = set[str](), Values()
    for prefix in {prefix: None for _, taken in ranks for prefix in taken}:
        passes = [(theirs, taken[prefix]) for theirs, taken in ranks if prefix in taken]
        passes = [(theirs, snapshot) for theirs, snapshot in passes if snapshot.state and theirs]
        for name in passes[0][1].results if len(passes) > 1 else ():
            if all(_are_close(x.get(prefix + name), s.results.get(name)) for x, s in passes):
                of_metrics.add(prefix + name)
        states = [snapshot.state for _, snapshot in passes]
        own |= {prefix + name: value for name, value in _joined(model, states).items()}

    # A rank that had no data may lack the metrics. A state outside variables shows as a difference.
    found = [theirs for theirs in team.gather(own, "joined_logs").values() if theirs]
    for name in sorted(of_metrics):
        if found and all(_are_close(theirs.get(name), found[0].get(name)) for theirs in found):
            values[name] = found[0][name]
        else:
            warnings.warn(
                f"The ranks' states of the metric {name!r} cannot be combined, so it is the mean "
                "of their results, and not the score of all the data. Write it as a ratio of sums "
                "that it keeps by `add_variable`, or as a subclass of `keras.metrics.Sum`.",
                stacklevel=2,
            )
    return {name: value if value.ndim else float(value) for name, value in values.items()}


def _numbers(logs: dict[str, Any]) -> Values:
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {name: value for name, value in arrays.items() if value.dtype.kind in "fiu"}


def _are_close(first: Any, second: Any, tolerance: float = 1e-5) -> bool:
    if first is None or second is None or np.shape(first) != np.shape(second):
        return False
    return bool(np.allclose(first, second, tolerance, 0, equal_nan=True))


def _joined(model: keras.Model, states: list[list[np.ndarray]]) -> Values:
    """The results at the sum of the states, of those metrics whose states are sums."""
    shapes = [tuple(variable.shape) for variable in model.metrics_variables]
    if len(states) < 2 or any([x.shape for x in state] != shapes for state in states):
        return {}
    total = [np.sum(parts, axis=0) for parts in zip(*states, strict=True)]
    others = [metric for metric in internals.single_metrics(model) if not _holds_sums(metric)]
    unknown = {id(variable) for metric in others for variable in metric.variables}
    is_unknown = [id(variable) in unknown for variable in model.metrics_variables]
    first, second = (
        _results_at(model, [x * (f if u else 1) for x, u in zip(total, is_unknown, strict=True)])
        for f in _FACTORS
    )
    results = _results_at(model, total).items()
    return {name: value for name, value in results if _are_close(first[name], second[name], 0.02)}


def _holds_sums(metric: keras.Metric) -> bool:
    return isinstance(metric, keras.metrics.Sum) or type(metric).__module__.startswith("keras.")


def _results_at(model: keras.Model, state: list[np.ndarray]) -> Values:
    pairs = zip(model.metrics_variables, state, strict=True)
    with keras.StatelessScope([(variable, np.asarray(x, variable.dtype)) for variable, x in pairs]):
        return _numbers(model.get_metrics_result())
