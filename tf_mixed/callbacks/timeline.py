"""A record of scales and skipped steps whose size does not grow with the run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Column:
    first_step: int
    scales: dict[str, float]  # sampled when the column began
    skipped: int = 0


@dataclass
class Timeline:
    """Columns of `stride` steps. When there are too many, neighbours merge and `stride` doubles."""

    stride: int
    max_columns: int
    steps: int = 0
    columns: list[Column] = field(default_factory=list)

    def add(self, steps: int, skipped: int, read_scales: Callable[[], dict[str, float]]) -> None:
        if self._is_due() and len(self.columns) >= self.max_columns:
            for kept, dropped in zip(self.columns[::2], self.columns[1::2], strict=False):
                kept.skipped += dropped.skipped
            self.columns, self.stride = self.columns[::2], 2 * self.stride
        if self._is_due():
            self.columns.append(Column(self.steps, read_scales()))
        self.columns[-1].skipped += skipped
        self.steps += steps

    def _is_due(self) -> bool:
        return not self.columns or self.steps >= self.columns[-1].first_step + self.stride
