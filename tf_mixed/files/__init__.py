"""Has a run go on from its files as if it had never stopped."""

from __future__ import annotations

import functools

from tf_mixed.files import atomic, checkpoints, extras, lora
from tf_mixed.fit import hooks


@functools.cache
def install() -> hooks.Extension:
    """Returns the extension that goes with every other."""
    for part in (atomic, checkpoints, extras):
        part.install()
    return lora.EXTENSION
