"""Lets `starter.py` resume a run that one of its earlier versions has saved.

The checksum in `run.json` covers the script, and in format 1 also the number of ranks.
"""

import math
import zlib
from typing import Any

_OF_FORMAT_1, _OF_FORMAT_2 = (2915314401, 2242321874), (1054937323,)  # the released scripts
_BATCH = 32


def _checksum(*parts: Any) -> int:
    return zlib.crc32(str(list(parts)).encode())


def upgraded(run: dict[str, Any], names: list[str], sums: list[int], script: int) -> dict[str, Any]:
    """The record that today's `script` would have written. Any other comes back as it is."""
    today = {"checksum": _checksum(names, script, *sums)}
    if run["checksum"] in (_checksum(names, old, *sums) for old in _OF_FORMAT_2):
        return run | today
    for ranks in range(1, min(len(names) // 10, 256) + 1) if "format" not in run else ():
        if run["checksum"] in (_checksum(names, ranks, old, *sums) for old in _OF_FORMAT_1):
            steps = math.ceil((len(names) - math.ceil(len(names) / 10)) // ranks / _BATCH)
            return today | {"ranks": ranks, "since": [0, 0, steps]}
    return run
