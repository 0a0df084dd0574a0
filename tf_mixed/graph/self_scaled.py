"""Tells the products of `autocast`, which scale themselves, from float16 that needs a scale."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_mixed.graph import walk

# The name scope of `autocast`'s products, which scale their own gradients.
SELF_SCALED = "tf_mixed_product"


def computes_in_float16(ops: Sequence[tf.Operation]) -> bool:
    """Whether they need a loss scale. The products of `autocast` do not."""
    narrow = [op for op in walk.nested_ops(ops) if any(t.dtype == tf.float16 for t in op.outputs)]
    others = [op for op in narrow if not is_self_scaled(op)]
    # Loops and calls hand those products' operands around, but never cast them.
    return any(op.type == "Cast" for op in others) if len(others) < len(narrow) else bool(narrow)


def is_self_scaled(op: tf.Operation) -> bool:
    return SELF_SCALED in op.name
