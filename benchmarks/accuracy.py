"""Gradients against float32's, on the tiny models of the tests."""

from __future__ import annotations

from benchmarks import timing
from tests import models, tools


def accuracy() -> None:
    rows = []
    for name, builder in {**models.WIDE_RANGE, **models.ORDINARY}.items():
        exact = tools.fitted_gradients(builder)
        both = [tools.fitted_gradients(builder, wrap) for wrap in (tools.Stock, tools.Adaptive)]
        errors = [f"{tools.worst_error(gradients, exact):.2%}" for gradients in both]
        flushed = [f"{tools.flushed_share(gradients, exact):.2%}" for gradients in both]
        rows.append([name, *errors, *flushed])
    timing.table(["model", "error, stock", "per layer", "flushed, stock", "per layer"], rows)
