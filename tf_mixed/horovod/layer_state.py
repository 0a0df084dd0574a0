"""What layers hold outside their variables, which a broadcast therefore does not copy.

`Normalization` computes with a copy of its variables, which is renewed here. All other such state,
as a vocabulary or a constant, cannot be copied. So the layer in which it differs is named: here by
its settings, and in `layer_outputs.py` by what it computes.
"""

from __future__ import annotations

import gc
import uuid
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats, sync_batch_norm
from tf_mixed.compare import layer_names
from tf_mixed.compat import keras_layers, tf_traces
from tf_mixed.horovod.team import Team

_NORMALIZATIONS: weakref.WeakSet[keras.Layer] = weakref.WeakSet()
ADVICE = (
    "Give that layer the same state on every rank: make it on rank 0 and send it by "
    "`hvd.broadcast_object`, or adapt the layer to the same data everywhere."
)


def watch(objects: Iterable[Any]) -> None:
    """Spares `after_broadcast` the search for the layers among these."""
    found = (x for x in objects if issubclass(type(x), keras.layers.Normalization))
    _NORMALIZATIONS.update(layer for layer in found if vars(layer).get("built"))


def after_broadcast(variables: Sequence[Any], team: Team) -> None:
    layers = _normalizations_of(variables)
    if tf.executing_eagerly():
        _renew(layers, variables)
        if norms := sync_batch_norm.owners_of(variables):
            match_norms(norms, team)
    elif layers:
        # These reads make it wait for the new values.
        reads = [tf.identity(weight.value) for layer in layers for weight in layer.weights]
        tf.py_function(lambda *_: _renew(layers, variables), reads, [])


def _normalizations_of(variables: Sequence[Any]) -> list[keras.Layer]:
    """A variable does not know its layer, so only the garbage collector can find a new one."""
    names = [floats.name_of(v).split("/")[-1].removesuffix(":0") for v in variables]
    means = [variables[i] for i in range(len(names)) if names[i : i + 2] == ["mean", "variance"]]

    def are_known() -> bool:
        return all(any(_has_any(layer, [mean]) for layer in _NORMALIZATIONS) for mean in means)

    if not are_known():
        watch(gc.get_objects())
    if not are_known() and gc.get_freeze_count():  # it lists no frozen object
        gc.unfreeze()
        watch(gc.get_objects())
        gc.freeze()
    return [layer for layer in _NORMALIZATIONS if _has_any(layer, variables)]


def _renew(normalizations: Sequence[keras.Layer], variables: Sequence[Any]) -> None:
    for layer in normalizations:
        before = (layer.mean, layer.variance)
        layer.finalize_state()
        if all(map(np.array_equal, before, (layer.mean, layer.variance))):
            layer.mean, layer.variance = before  # the traces that hold these are known by them
        else:
            tf_traces.retrace_users_of([*before, *variables])


def match_norms(layers: Sequence[keras.Layer], team: Team) -> None:
    """A collective. It has the synchronized batch norms among these go by one name on all ranks.

    Until then they go by the order of their first use, which differs if one rank builds anew.
    """
    if not (team.is_global and team.is_distributed):
        return
    norms = list(filter(sync_batch_norm.is_synchronized, layers))
    own = list(map(sync_batch_norm.collective_name, norms))
    names, fresh = zip(*team.gather((own, uuid.uuid4().hex[:12]), "norms").values(), strict=True)
    if len(set(map(len, names))) == 1:  # or else a rank has not built the model yet
        for index, (norm, *theirs) in enumerate(zip(norms, *names, strict=True)):
            if not theirs[0] or len(set(theirs)) > 1:
                sync_batch_norm.name_collective(norm, f"sum_{fresh[0]}_{index}")


def unlike_preprocessing(model: keras.Model, team: Team, local: Sequence[Any]) -> str:
    """Where the settings or the data of a preprocessing layer first differ, as "in 'name'"."""
    layers = [x for x in keras_layers.preprocessing_layers(model) if not _has_any(x, local)]
    first, *others = team.gather(list(map(_checksum, layers)), "preprocessing").values()
    differing = [i for theirs in others for i, sum_ in enumerate(theirs) if first[i:][:1] != [sum_]]
    found = differing and min(differing) < len(layers)
    return f"in {layer_names.paths_with_model(model)[layers[min(differing)]]!r}" if found else ""


def _has_any(layer: keras.Layer, variables: Sequence[Any]) -> bool:
    keys = {id(floats.backend_value(variable)) for variable in variables}
    return any(id(weight.value) in keys for weight in layer.weights)


def _checksum(layer: keras.Layer) -> int:
    """Of a layer that draws random numbers nothing counts: the ranks may augment differently."""
    if not keras_layers.is_keras_layer(layer) or layer.variables != layer.weights:
        return 0
    config = {
        k: v for k, v in layer.get_config().items() if k not in ("name", "seed", "vocabulary")
    }
    data = [*layer.get_weights(), *vocabulary_of(layer)]
    values = keras.tree.map_structure(_comparable, (config, data))
    return zlib.crc32(repr(values).encode())


def _comparable(value: Any) -> Any:
    """Statistics of the same data may differ in their last digits."""
    if callable(value):
        return None
    array = np.asarray(value)
    return [f"{x:.4g}" for x in array.ravel()] if array.dtype.kind == "f" else array.tolist()


def vocabulary_of(layer: keras.Layer) -> list[Any]:
    return list(layer.get_vocabulary()) if hasattr(layer, "get_vocabulary") else []
