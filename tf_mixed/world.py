"""All the ranks of a Horovod job, for code that must also work without Horovod."""

from __future__ import annotations

import sys
from typing import Any


def team() -> Any:
    """A `horovod.team.Team` of them, or None unless the program has joined a job."""
    horovod = sys.modules.get("tf_mixed.horovod")
    return horovod.team.Team() if horovod and horovod.is_initialized() else None


def gather(value: Any) -> list[Any]:
    """Each rank's Python object."""
    return list(ranks.gather(value, "of_world").values()) if (ranks := team()) else [value]
