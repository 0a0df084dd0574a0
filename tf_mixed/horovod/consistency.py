"""A cheap check that all ranks hold the same weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import horovod.tensorflow as raw
import numpy as np
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.horovod import collectives


@tf.function(autograph=False)
def _differs(variables: list[tf.Variable]) -> tf.Tensor:
    # Integer sums, which wrap around, are exact in any order and on any device. The bit patterns
    # are squared so that one weight's step up does not cancel another's step down.
    words = [tf.bitcast(v, tf.uint16 if v.dtype.size == 2 else tf.uint32) for v in variables]
    sums = tf.stack([tf.reduce_sum(tf.square(tf.cast(bits, tf.int64))) for bits in words])
    highest, minus_lowest = tf.unstack(collectives.maximum(tf.stack([sums, -sums]), "checksums"))
    return tf.not_equal(highest, -minus_lowest)


def assert_in_sync(variables: Sequence[Any]) -> None:
    """Raises a `RuntimeError` on every rank unless all hold the same values in `variables`.

    It is a collective, for eager code. It sends two checksums per variable.
    """
    if raw.size() == 1 or not variables:
        return
    differing = np.flatnonzero(_differs([floats.backend_value(v) for v in variables]))
    if differing.size:
        first = variables[differing[0]]
        raise RuntimeError(
            f"The ranks no longer hold the same weights: {differing.size} of {len(variables)} "
            f"variables differ, first '{getattr(first, 'path', first.name)}'. Check that the "
            "optimizer went through `hvd.DistributedOptimizer` or `hvd.load_model`, and that no "
            "callback changes the weights or the learning rate on some ranks only."
        )
