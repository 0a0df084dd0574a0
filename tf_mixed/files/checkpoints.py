"""Prepares a model for what a `tf.train.Checkpoint` is about to restore."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import patches


def install() -> None:
    patches.install(patches.CHECKPOINT_BIND, _preparing)


def _preparing(bind: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def prepare_and_bind(position: Any, trackable: Any) -> bool:
        saved = position.object_proto
        if isinstance(trackable, storage.StoredVariable):
            types = (position.checkpoint.dtype_map[x.checkpoint_key] for x in saved.attributes)
            storage.promote([trackable] * (tf.float32 in types))
        for name in (child.local_name for child in saved.children):
            if isinstance(trackable, keras.Layer) and name.startswith(marking.IN_CHECKPOINTS):
                kept = json.loads(name.removeprefix(marking.IN_CHECKPOINTS))
                marking.restore_kept(trackable, kept)
        return bind(position, trackable)

    return prepare_and_bind
