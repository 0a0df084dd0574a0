"""Checks of the numbers that users pass, with errors that name the argument."""

from __future__ import annotations

import math
import numbers
from typing import Any

from tf_mixed import floats


def real(name: str, value: Any, above: float, below: float = math.inf) -> float:
    """`value` as a float strictly between two bounds."""
    expected = f"a number above {above:g}" + (f" and below {below:g}" if below < math.inf else "")
    if not above < _number(name, value, expected) < below:
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    return float(value)


def scale(name: str, value: Any) -> float:
    """`value` as a float that can serve as a loss scale."""
    expected = "a positive number from 2**-126 to 2**126, such as 2.0**15"
    if not floats.SMALLEST_SCALE <= _number(name, value, expected) <= floats.LARGEST_SCALE:
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    return float(value)


def count(name: str, value: Any) -> int:
    """`value` as a whole number of at least 1. A float such as 1e4 will do."""
    expected = "a whole number of at least 1"
    if not 1 <= _number(name, value, expected) < 2**63 or value != int(value):
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    return int(value)


def _number(name: str, value: Any, expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    return float(value)
