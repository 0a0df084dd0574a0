"""Finds the first layer in which ranks with the same weights compute different things."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.compare import batches, eager, layer_names, probe, sampling
from tf_mixed.compat import tf_tapes
from tf_mixed.horovod.team import Team

_ROWS, _ENTRIES = 4, 2**10
_TOLERATED, _JUMP = 1e-3, 30.0  # in float32, on cards that may sum in different orders
_LEAST_SPREAD = 0.01  # of the median, so that float32's rounding stays below what is tolerated
_REPEATS = 8

# Samples of the inputs and then of the outputs of each layer, in order, and where they were taken.
Pass = list[tuple[str, list[np.ndarray]]]


def first_difference(model: keras.Model, data: Any, team: Team) -> str:
    """Where some rank first computes something else from the first rank's batch, as "in 'name'".

    Ranks may rightly differ after a random draw, a state that each call moves on, or a collective.
    So the comparison ends there, as it does where the model does not run eagerly.
    """
    x = team.of_first(_few_rows(model, data) if team.is_first else None, "rows")
    if x is None:
        return ""
    (own,) = _passes(model, x, 1)
    exact = team.of_first(own if team.is_first else None, "layer_outputs")
    jumps = team.gather(list(_jumps(own, exact)), "unlike_outputs").values()
    if not (found := [index for theirs in jumps for index in theirs]):
        return ""
    unsteady = (index for again in _passes(model, x, _REPEATS) for index in _jumps(again, own))
    ends = team.gather(min(unsteady, default=len(own)), "steady_outputs").values()
    return exact[min(found)][0] if min(found) < min(ends) else ""


def _few_rows(model: keras.Model, data: Any) -> Any:
    batch = batches.Batch(batches.of_step(data).x)
    if not all(isinstance(item, tf.Tensor) for item in keras.tree.flatten(batch.x)):
        return None
    if batches.has_free_rows(model, batch) and not batches.has_square(batch):
        batch = batches.rows_of(batch, np.arange(min(batch.size, _ROWS)))
    return keras.tree.map_structure(np.asarray, batch.x)


def _passes(model: keras.Model, x: Any, count: int) -> list[Pass]:
    """States and generators move on from one pass to the next, and are restored at the end."""
    passes: list[Pass] = [[] for _ in range(count)]
    paths, current = layer_names.paths_with_model(model), Pass()

    def observe(layer: keras.Layer, inputs: list[tf.Tensor], outputs: list[tf.Tensor]) -> None:
        # A difference at a layer's input comes from the code of the model, or of a layer around it.
        for word, tensors in (("before", inputs), ("in", outputs)):
            samples = [
                sampling.as_compared(sampling.sample(tensor, _ENTRIES).numpy())
                for tensor in tensors
            ]
            current.append((f"{word} {paths[layer]!r}", samples))

    def end_at_collective(op_type: str, *_: Any) -> None:
        nonlocal current
        if op_type.startswith("Horovod"):
            current = []

    with (
        contextlib.suppress(Exception),  # the step itself will raise, if it must
        eager.without_effects(),
        probe.in_float32(model),
        probe.watching(model, observe),
        tf_tapes.after_each_op(end_at_collective),
    ):
        _fill_zero_weights(model)
        x = keras.tree.map_structure(batches.as_tensor_if_array, x)
        for index in range(count):
            current = passes[index]
            with eager.repeatable():
                observe(model, [], probe.float_tensors(model(x, training=False)))
    return passes


def _fill_zero_weights(model: keras.Model) -> None:
    """A layer that starts at zero would hide every factor before and after it."""
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        if not tf.math.count_nonzero(weight):
            weight.assign(tf.cast(random.normal(0, 0.1, weight.shape), weight.dtype))


def _jumps(found: Pass, exact: Pass) -> Iterator[int]:
    """Small differences add up from layer to layer, so only a jump counts."""
    before = 0.0
    for index, ((_, own), (_, theirs)) in enumerate(zip(found, exact, strict=False)):
        error = max(map(_error, own, theirs), default=0.0)
        if error > max(_TOLERATED, _JUMP * before):
            yield index
        before = max(before, error)


def _error(found: np.ndarray, exact: np.ndarray) -> float:
    """Also relative to the spread, since a field such as pressure stays near a large value."""
    finite = exact[np.isfinite(exact)]
    middle = float(np.median(finite)) if finite.size else 0.0
    of_spread = sampling.error(found - middle, exact - middle, _LEAST_SPREAD * abs(middle))
    return max(of_spread, sampling.error(found, exact))
