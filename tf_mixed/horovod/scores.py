"""Turns the ranks' logs into those of all their data, by adding up the states of their metrics.

A mean of the ranks' results is not that: their shards differ in size, and a root or a ratio is not
linear.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_mixed.horovod import summing
from tf_mixed.horovod.team import Team

Values = dict[str, np.ndarray]


class MetricsSnapshot(NamedTuple):
    """Of one rank's metrics, at the end of a pass over its data."""

    results: Values
    state: list[np.ndarray]

    @classmethod
    def of(cls, model: keras.Model) -> MetricsSnapshot:
        state = [variable.numpy() for variable in model.metrics_variables]
        return cls(_results_at(model, state), state)


def combined(
    model: keras.Model, logs: dict[str, Any], snapshots: dict[str, MetricsSnapshot], team: Team
) -> dict[str, Any]:
    """A collective. `snapshots` has one for each prefix of the logs' names, such as "val_".

    A log that is no metric's result is averaged over the ranks that have it.
    """
    ranks = list(team.gather((_numbers(logs), snapshots), "logs").values())
    names = {name: None for theirs, _ in ranks for name in theirs}
    values = {n: np.mean([theirs[n] for theirs, _ in ranks if n in theirs], axis=0) for n in names}

    sources, own = dict[str, list[str]](), Values()
    prefixes = sorted({prefix for _, taken in ranks for prefix in taken}, key=len)
    for prefix in prefixes:
        passes = [(theirs, taken[prefix]) for theirs, taken in ranks if prefix in taken]
        passes = [(theirs, snapshot) for theirs, snapshot in passes if snapshot.state and theirs]
        for name in (name for name in names if name.startswith(prefix)):
            sources[name] = [prefix + x for x in _metrics_behind(name, prefix, passes)]
        states = [snapshot.state for _, snapshot in passes]
        own |= {prefix + name: value for name, value in _joined(model, states).items()}

    # A rank that had no data may lack the metrics. A state outside variables shows as a difference.
    found = [theirs for theirs in team.gather(own, "joined_logs").values() if theirs]
    for name in sorted(name for name in sources if sources[name]):
        joined = [theirs.get(source) for theirs in found for source in sources[name]]
        if joined and all(_are_close(value, joined[0]) for value in joined):
            values[name] = joined[0]
        else:
            warnings.warn(
                f"The ranks' states of the metric {name!r} cannot be combined, so it is the mean "
                "of their results, and not the score of all the data. Have its `update_state` only "
                "add to variables from `add_variable`, and log it under its own name.",
                stacklevel=2,
            )
    return {name: value if value.ndim else float(value) for name, value in values.items()}


def _metrics_behind(
    name: str, prefix: str, passes: list[tuple[Values, MetricsSnapshot]]
) -> list[str]:
    """Those whose result is this log on every rank. A step may log one under another name."""
    matches = [
        metric
        for metric in (passes[0][1].results if len(passes) > 1 else ())
        if all(_are_close(logs.get(name), taken.results.get(metric)) for logs, taken in passes)
    ]
    return [metric for metric in matches if prefix + metric == name] or matches


def _numbers(logs: dict[str, Any]) -> Values:
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {name: value for name, value in arrays.items() if value.dtype.kind in "fiu"}


def _are_close(first: Any, second: Any) -> bool:
    if first is None or second is None or np.shape(first) != np.shape(second):
        return False
    return bool(np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True))


def _joined(model: keras.Model, states: list[list[np.ndarray]]) -> Values:
    """The results at the sum of the states, of those metrics whose states are sums."""
    shapes = [tuple(variable.shape) for variable in model.metrics_variables]
    if len(states) < 2 or any([x.shape for x in state] != shapes for state in states):
        return {}
    total = [np.sum(parts, axis=0) for parts in zip(*states, strict=True)]
    others = [x for x in single_metrics(model) if not summing.holds_sums(x, model)]
    unknown = {id(variable) for metric in others for variable in metric.variables}
    # A result that depends on any other state shows by a change when that state is disturbed.
    random = np.random.default_rng(0)
    disturbed = [
        x * random.uniform(2, 9, x.shape) + random.uniform(2, 9) if id(variable) in unknown else x
        for variable, x in zip(model.metrics_variables, total, strict=True)
    ]
    results, changed = _results_at(model, total), _results_at(model, disturbed)
    return {name: value for name, value in results.items() if _are_close(value, changed[name])}


def _results_at(model: keras.Model, state: list[np.ndarray]) -> Values:
    pairs = zip(model.metrics_variables, state, strict=True)
    with keras.StatelessScope([(variable, np.asarray(x, variable.dtype)) for variable, x in pairs]):
        return _numbers(model.get_metrics_result())


def single_metrics(model: keras.Model) -> list[keras.Metric]:
    """Its metrics, with those that it was compiled with in place of their holder."""
    holder = model._compile_metrics if model.compiled else None  # noqa: SLF001
    return [
        m for metric in model.metrics for m in (holder.metrics if metric is holder else [metric])
    ]
