"""What Keras's files lack for an exact resume. It lies beside their own entries, which stay as is.

Keras gives each layer and optimizer a group `PATH/vars`. Ours is `PATH/tf_mixed/vars`, which other
readers pass over. Its entry `record` is JSON, with a `format_version` of 1 and any of these:

    epoch        of a model that `BackupAndRestore` has saved: where `fit` goes on
    autocast     of a layer: what `autocasting/arguments.py` says of it
    kept         its products that the check has moved to float32
    narrow       the types of its weights that stay in 16 bits, or "float32" for those that did
    draws        how often each of its seed generators has drawn
    lora_alpha   of a layer with adapters, whose kernel Keras saves with those merged into it
    is_unscaled  of a wrapper: that it left the loss unscaled, for the sake of `autocast`
    built_for    of a plain optimizer under `autocast`: the positions of its weights in the model
    trainable    with that: the positions of all trainable weights
    start        with that: its class and its settings at the start of the run

The other entries are arrays: for a layer with adapters, all its weights as they are, by position,
and for such an optimizer, the variables of the wrapper that stands in for it, by name.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from tf_mixed import scopes
from tf_mixed.autocasting import api, arguments, marking
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import keras_layers, keras_models, keras_optimizers, patches
from tf_mixed.files import lora
from tf_mixed.fit import hooks
from tf_mixed.optimizers import stand_ins
from tf_mixed.optimizers.base import ScalingOptimizer, is_trained_by_wrapper, step_of

FORMAT_VERSION = 1
BACKUP = contextvars.ContextVar[dict[str, int] | None]("backup", default=None)  # gives or gets
Record = dict[str, Any]
Arrays = dict[str, Any]


@dataclasses.dataclass
class _Loading:
    model: Any
    records: dict[keras.Layer, Record] = dataclasses.field(default_factory=dict)
    unscaled: list[ScalingOptimizer] = dataclasses.field(default_factory=list)


_SAVED = contextvars.ContextVar[Any]("saved", default=None)  # the model, if it is ours
_LOADING = contextvars.ContextVar[_Loading | None]("loading", default=None)
_IS_NEW_MODEL = contextvars.ContextVar("loads_new_model", default=True)
_SKIPS = contextvars.ContextVar("skips_mismatches", default=False)
IS_FOR_RANKS = contextvars.ContextVar("loads_for_ranks", default=False)  # they will wrap it


def install() -> None:
    patches.install(patches.SAVE_STATE, _saving)
    patches.install(patches.LOAD_STATE, _loading)
    patches.install(patches.LOAD_WEIGHTS, _loading_weights)


def is_ours(model: Any) -> bool:
    """Whether it is under `autocast`, or one of our optimizers trains it, in any loop."""
    if not isinstance(model, keras.Layer):
        return False
    return bool(hooks.extensions_of(model)) or any(map(is_trained_by_wrapper, model.weights))


def _group(inner_path: str) -> str:
    return f"{inner_path}/tf_mixed".lstrip("/")


def _saving(save: Callable[..., None]) -> Callable[..., None]:
    """Keras calls `save` for the model, and from there for each part."""

    def save_more(saveable: Any, weights_store: Any, *args: Any, **kwargs: Any) -> None:
        path, is_new = kwargs["inner_path"], id(saveable) not in kwargs["visited_saveables"]
        model = _SAVED.get() if path else saveable if is_ours(saveable) else None
        with scopes.assigned(_SAVED, model):
            save(saveable, weights_store, *args, **kwargs)
        if model is None or not (is_new and weights_store):
            return
        record, arrays = _extras_of(saveable, model)
        if record := record | ({} if path else BACKUP.get() or {}):
            text = json.dumps({"format_version": FORMAT_VERSION, **record})
            group = weights_store.make(_group(path))
            for name, value in {"record": np.frombuffer(text.encode(), np.uint8), **arrays}.items():
                group[name] = value

    return save_more


def _extras_of(saveable: Any, model: keras.Layer) -> tuple[Record, Arrays]:
    if isinstance(saveable, keras.Optimizer) and (state := stand_ins.state_of(saveable)):
        known = keras_optimizers.known_variables(keras_optimizers.innermost(saveable))
        trainable = _positions(model.trainable_weights, model)
        record: Record = {"built_for": _positions(known, model), "trainable": trainable}
        return record | {"start": stand_ins.start_of(saveable)}, state
    if isinstance(saveable, ScalingOptimizer) and step_of(saveable).scaler.demand.is_waived:
        return {"is_unscaled": True}, {}
    if not isinstance(saveable, keras.Layer):
        return {}, {}
    weights = enumerate(keras_layers.own_weights(saveable))
    record = {
        "autocast": arguments.of(saveable),
        "kept": marking.kept_of(saveable),
        "narrow": {i: dtype for i, weight in weights if (dtype := storage.history_of(weight))},
        "draws": keras_layers.draws(saveable),
        "lora_alpha": lora.alpha_of(saveable),
    }
    return {name: value for name, value in record.items() if value}, lora.weights_of(saveable)


def _positions(weights: Iterable[Any], model: keras.Layer) -> list[int | None]:
    positions = {id(weight): position for position, weight in enumerate(model.weights)}
    return [positions.get(id(weight)) for weight in weights]


def _loading_weights(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def load_weights(*args: Any, **kwargs: Any) -> None:
        skips = bool(kwargs.get("skip_mismatch"))
        with scopes.assigned(_IS_NEW_MODEL, False), scopes.assigned(_SKIPS, skips):
            load(*args, **kwargs)

    return load_weights


def _loading(load: Callable[..., None]) -> Callable[..., None]:
    def load_more(saveable: Any, weights_store: Any, *args: Any, **kwargs: Any) -> None:
        own = functools.partial(load, saveable, weights_store, *args, **kwargs)
        if not weights_store or id(saveable) in (kwargs.get("visited_saveables") or ()):
            return own()
        if (path := kwargs["inner_path"]) and (loading := _LOADING.get()):
            return _load_part(loading, saveable, _read(weights_store, path), own)
        with scopes.assigned(_LOADING, loading := _Loading(saveable)), storage.loaded(saveable):
            _load_part(loading, saveable, _read(weights_store, path), own)
        return _finish(loading)

    return load_more


def _finish(loading: _Loading) -> None:
    optimizer = keras_models.compiled_with(loading.model, "optimizer")
    if _IS_NEW_MODEL.get() and (isinstance(optimizer, ScalingOptimizer) or IS_FOR_RANKS.get()):
        _turn_autocast_on(loading.records)
    lost = [x for x, own in loading.records.items() if "lora_alpha" in own and not lora.alpha_of(x)]
    if lost and _IS_NEW_MODEL.get():
        warnings.warn(
            f"The model's config lacks its LoRA adapters, so {len(lost)} of them are merged into "
            "the weights. To go on training, build the model as before, and call `load_weights`.",
            stacklevel=2,
        )
    for layer, record in loading.records.items():
        marking.restore_kept(layer, record.get("kept", ()))
    if loading.unscaled and isinstance(loading.model, keras.Layer) and marking.is_on(loading.model):
        for wrapper in loading.unscaled:
            step_of(wrapper).scaler.demand.is_needed = False


def _read(store: Any, path: str) -> tuple[Record, Arrays]:
    group = store.get(_group(path))
    arrays = {name: group[name] for name in list(group.keys())}
    record = json.loads(arrays.pop("record").tobytes()) if arrays else {}
    if (version := record.get("format_version", 0)) > FORMAT_VERSION:
        raise ValueError(
            f"The file has tf_mixed's format version {version}, but this tf_mixed reads versions "
            f"up to {FORMAT_VERSION}. Upgrade tf-mixed."
        )
    return record, arrays


def _load_part(
    loading: _Loading, saveable: Any, found: tuple[Record, Arrays], load: Callable[[], None]
) -> None:
    record, arrays = found
    if "epoch" in record and (backup := BACKUP.get()) is not None:
        backup["epoch"] = record["epoch"]
    if "is_unscaled" in record and isinstance(saveable, ScalingOptimizer):
        loading.unscaled.append(saveable)
    if "built_for" in record and marking.is_on(loading.model):
        _prepare_optimizer(loading.model, saveable, record)
        if saveable.built:
            stand_ins.restore(loading.model, saveable, record["start"], arrays)
    if not (isinstance(saveable, keras.Layer) and record):
        return load()
    loading.records[saveable] = record
    storage.promote(w for w, dtype in _narrow_weights(saveable, record) if dtype == "float32")
    load()
    lora.restore(saveable, record.get("lora_alpha"), arrays)
    keras_layers.set_draws(saveable, record.get("draws", ()))  # each rank keeps its own seeds
    return None


def _narrow_weights(layer: keras.Layer, record: Record) -> list[tuple[keras.Variable, str]]:
    types, weights = record.get("narrow", {}), enumerate(keras_layers.own_weights(layer))
    return [(weight, types[str(i)]) for i, weight in weights if str(i) in types]


def _prepare_optimizer(model: keras.Model, optimizer: keras.Optimizer, record: Record) -> None:
    """Keras drops the state of an optimizer that is not built. That is right for another run."""
    is_alike = record["trainable"] == _positions(model.trainable_weights, model)
    is_alike &= record["start"] == stand_ins.start_of(optimizer) and not _SKIPS.get()
    if is_alike and not optimizer.built and (own := record["built_for"]) and None not in own:
        weights = model.weights
        with stand_ins.scope_of(model):
            optimizer.build([weights[position] for position in own])


def _turn_autocast_on(records: dict[keras.Layer, Record]) -> None:
    """Its config is that of a float32 model, so frozen weights must also return to 16 bits."""
    calls = {layer: record["autocast"] for layer, record in records.items() if "autocast" in record}
    for layer, record in records.items() if calls else ():
        for weight, dtype in _narrow_weights(layer, record):
            storage.store_as(weight, dtype)
    api.repeat(calls)
