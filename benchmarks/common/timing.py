"""Interleaved timing. It needs only NumPy, so that `replay` can use it without TensorFlow."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np

Times = dict[str, np.ndarray]


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> Times:
    """Seconds per call in each round. A contender must wait for its own result."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(contenders)):
            start = clock()
            for _ in range(calls):
                contenders[name]()
            times[name].append((clock() - start) / calls)
    return {name: np.array(values) for name, values in times.items()}


def spread(values: np.ndarray, digits: int = 2) -> str:
    """The median, with the quartiles."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(title: str, times: Times, *baselines: str, **columns: Mapping[str, str]) -> None:
    """Prints a Markdown table. Ratios are taken within each round."""
    header = [title, "ms", *(f"over {name}" for name in baselines), *columns]
    rows = [
        [
            name,
            spread(1e3 * values),
            *(spread(values / times[baseline], 3) for baseline in baselines),
            *(column.get(name, "") for column in columns.values()),
        ]
        for name, values in times.items()
    ]
    table(header, rows)


def table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)
