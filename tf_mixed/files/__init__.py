"""Has a run go on from its files as if it had never stopped."""

from __future__ import annotations

import functools

import keras

from tf_mixed.files import atomic, best_scores, checkpoints, extras, lora
from tf_mixed.fit import hooks


@functools.cache
def install() -> hooks.Extension:
    """Returns the extension that goes with every other."""
    for part in (atomic, checkpoints, extras):
        part.install()
    return hooks.Extension(before_callbacks=_add_to_fit)


def _add_to_fit(model: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
    lora.add_to_fit(model, callbacks)
    best_scores.add_to_fit(model, callbacks)
