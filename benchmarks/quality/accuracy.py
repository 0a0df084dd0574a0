"""Gradients against float32's, beside stock Keras."""

from __future__ import annotations

import functools

import numpy as np

from benchmarks.common import measuring, timing
from benchmarks.quality import contest
from benchmarks.zoo import architectures, hard_models, models

_COLUMNS = ("worst variable", "median variable", "skipped")
_WHO = ("stock", "per layer")


def _wide_range() -> None:
    """Through `fit`, at its third step."""
    rows = []
    for name, builder in models.WIDE_RANGE.items():
        exact = measuring.fitted_gradients(builder)
        runs = [
            measuring.fitted_gradients(builder, wrap)
            for wrap in (measuring.Stock, measuring.Adaptive)
        ]
        measures = (measuring.worst_error, measuring.flushed_share)
        rows.append([name, *(f"{measure(run, exact):.2%}" for measure in measures for run in runs)])
    columns = (f"{what}, {who}" for what in ("worst variable", "flushed") for who in _WHO)
    timing.table(["wide range", *columns], rows)


def _paper_s_rule() -> None:
    """On the 24 sigmoid layers, with the paper's bound on the accumulated scale and without."""
    exact, rows = measuring.fitted_gradients(models.deep_sigmoid), []
    for exponent in (10, 60):
        settings = {"rule": "approx_range", "max_accumulated_factor": 2.0**exponent}
        wrap = functools.partial(measuring.Adaptive, **settings)
        run = measuring.fitted_gradients(models.deep_sigmoid, wrap)
        rows.append([f"2**{exponent}", f"{measuring.worst_error(run, exact):.2%}"])
    timing.table(["the paper's rule, max_accumulated_factor", "worst variable"], rows)


def accuracy() -> None:
    _wide_range()
    _paper_s_rule()
    groups = {
        "hard": hard_models.HARD,
        "ordinary": models.ORDINARY,
        "real": architectures.REAL,
    }
    for title, builders in groups.items():
        rows = []
        for name, builder in builders.items():
            ours, stock = contest.Contest(builder).both()
            worst = [f"{max(run.errors):.2%}" for run in (stock, ours)]
            median = [f"{np.median(run.each[1]):.2%}" for run in (stock, ours)]
            rows.append([name, *worst, *median, str(stock.skipped), str(ours.skipped)])
        columns = (f"{what}, {who}" for what in _COLUMNS for who in _WHO)
        timing.table([title, *columns], rows)
