"""What layers hold outside their variables, which a broadcast therefore does not copy.

`Normalization` computes with a copy of its variables, which is renewed here. All other such state,
as a vocabulary or a constant, cannot be copied. So the layer in which it differs is named.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats, internals, sync_batch_norm
from tf_mixed.diagnosis import batches, probe, product_runs
from tf_mixed.horovod.team import Team

_ROWS, _ENTRIES = 4, 2**10
_TOLERATED, _JUMP = 1e-3, 30.0  # in float32, on cards that may sum in different orders
_NORMALIZATIONS: weakref.WeakSet[keras.Layer] = weakref.WeakSet()
ADVICE = (
    "Give that layer the same state on every rank: make it on rank 0 and send it by "
    "`hvd.broadcast_object`, or adapt the layer to the same data everywhere."
)


def watch(layers: Iterable[keras.Layer]) -> None:
    """Only a layer that was built before this module was imported needs it."""
    _NORMALIZATIONS.update(x for x in layers if isinstance(x, keras.layers.Normalization))


def after_broadcast(variables: Sequence[Any]) -> None:
    sync_batch_norm.number_layers(variables)
    copied = {id(floats.backend_value(variable)) for variable in variables}
    for layer in list(_NORMALIZATIONS):
        if any(id(weight.value) in copied for weight in layer.weights):
            before = [np.array(layer.mean), np.array(layer.variance)]
            layer.finalize_state()
            if not all(map(np.array_equal, before, (layer.mean, layer.variance))):
                internals.retrace_all_functions()  # a trace holds the old copy as a constant


def unlike_preprocessing(model: keras.Model, team: Team, local: Sequence[Any]) -> str:
    """Where the settings or the data of a preprocessing layer first differ, as "in 'name'"."""
    layers = [x for x in internals.preprocessing_layers(model) if not _has_any(x, local)]
    first, *others = team.gather(list(map(_checksum, layers)), "preprocessing").values()
    differing = [i for theirs in others for i, sum_ in enumerate(theirs) if first[i:][:1] != [sum_]]
    found = differing and min(differing) < len(layers)
    return f"in {probe.paths_with_model(model)[layers[min(differing)]]!r}" if found else ""


def _has_any(layer: keras.Layer, variables: Sequence[Any]) -> bool:
    keys = {id(floats.backend_value(variable)) for variable in variables}
    return any(id(weight.value) in keys for weight in layer.weights)


def _checksum(layer: keras.Layer) -> int:
    """Of a layer that draws random numbers nothing counts: the ranks may augment differently."""
    if not internals.is_keras_layer(layer) or layer.variables != layer.weights:
        return 0
    config = {
        k: v for k, v in layer.get_config().items() if k not in ("name", "seed", "vocabulary")
    }
    data = [*layer.get_weights(), *internals.vocabulary_of(layer)]
    values = keras.tree.map_structure(_comparable, (config, data))
    return zlib.crc32(repr(values).encode())


def _comparable(value: Any) -> Any:
    """Statistics of the same data may differ in their last digits."""
    if callable(value):
        return None
    array = np.asarray(value)
    return [f"{x:.4g}" for x in array.ravel()] if array.dtype.kind == "f" else array.tolist()


def unlike_outputs(model: keras.Model, data: Any, team: Team) -> str:
    """Where some rank first computes something else from the first rank's batch, or nothing.

    Every rank must have the same weights. A model that does not run eagerly is passed over.
    """
    is_first = team.is_first
    x = next(iter(team.gather(_few_rows(model, data) if is_first else None, "rows").values()))
    calls: list[tuple[keras.Layer, list[np.ndarray], list[np.ndarray]]] = []

    def observe(layer: keras.Layer, *sides: list[tf.Tensor]) -> None:
        inputs, outputs = ([product_runs.sample(t, _ENTRIES) for t in side] for side in sides)
        calls.append((layer, inputs, outputs))

    if x is not None:
        with (
            contextlib.suppress(Exception),  # the step itself will raise, if it must
            product_runs.without_effects(),
            probe.in_float32(model),
            probe.watching(model, observe),
        ):
            x = keras.tree.map_structure(batches.as_tensor_if_array, x)
            observe(model, [], probe.float_tensors(model(x, training=False)))
    own = [sides for _, *sides in calls]
    exact = next(iter(team.gather(own if is_first else None, "layer_outputs").values()))
    paths, found, before = probe.paths_with_model(model), "", 0.0
    for (layer, *sides), of_first in zip(calls, exact, strict=False):
        given, made = (
            max(map(product_runs.error, *pair), default=0)
            for pair in zip(sides, of_first, strict=True)
        )
        # Small differences add up from layer to layer, so only a jump counts. One at a layer's
        # input comes from the code of the model, or of a layer around it.
        for error, name in ((given, f"before {paths[layer]!r}"), (made, f"in {paths[layer]!r}")):
            found = found or name * (error > max(_TOLERATED, _JUMP * before))
            before = max(before, error)
    return next(filter(None, team.gather(found, "unlike_layer").values()), "")


def _few_rows(model: keras.Model, data: Any) -> Any:
    batch = batches.Batch(batches.of_step(data).x)
    if not all(isinstance(item, tf.Tensor) for item in keras.tree.flatten(batch.x)):
        return None
    if batches.can_be_cut(model, batch) and not batches.has_square(batch):
        batch = batches.rows_of(batch, np.arange(min(batch.size, _ROWS)))
    return keras.tree.map_structure(np.asarray, batch.x)


def _note_each_normalization() -> None:
    finalize_state = keras.layers.Normalization.finalize_state

    @functools.wraps(finalize_state)
    def noted(layer: keras.Layer) -> None:
        watch([layer])
        finalize_state(layer)

    keras.layers.Normalization.finalize_state = noted


_note_each_normalization()
