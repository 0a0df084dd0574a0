"""Describes one product, whether or not an op was made for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_mixed.graph import op_types


@dataclass(frozen=True)
class Call:
    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any]
    name: str | None = None

    @classmethod
    def of(cls, op: tf.Operation) -> Call:
        """The call that made `op`. JSON can hold its attributes."""
        names = [a.name for a in op.op_def.attr if a.type != "type" and a.name != "N"]
        values = (v.decode() if isinstance(v, bytes) else v for v in map(op.get_attr, names))
        return cls(op.type, list(op.inputs), dict(zip(names, values, strict=True)))

    @property
    def positions(self) -> tuple[int, ...]:
        """Where the two operands stand among the inputs. The data comes before a filter."""
        positions = op_types.PRODUCTS[self.op_type]
        return positions[::-1] if "BackpropInput" in self.op_type else positions

    @property
    def operands(self) -> list[tf.Tensor]:
        return [self.inputs[position] for position in self.positions]
