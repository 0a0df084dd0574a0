"""Marks some cases of a test. It stands apart from `tools`, which is also used without pytest."""

import pytest


def full(cases):
    """Parameters of a test, left to `make full-test`. A tuple holds several."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.full) for row in rows]


def others_full(chosen, cases):
    """Parameters of a test. CI runs the `chosen` ones, and `make full-test` the other `cases`."""
    cases = list(cases)
    assert all(case in cases for case in chosen)
    return [*chosen, *full(case for case in cases if case not in chosen)]
