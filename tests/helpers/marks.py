"""Marks some cases of a test. It stands apart from `tools`, which is also used without pytest."""

import pytest


def full(cases):
    """Parameters of a test, left to `make full-test`. A tuple holds several."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.full) for row in rows]


def every_other(cases):
    """Parameters of a test, of which each second one is left to `make full-test`."""
    cases = list(cases)
    return [*cases[::2], *full(cases[1::2])]
