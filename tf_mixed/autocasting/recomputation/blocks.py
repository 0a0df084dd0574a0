"""Finds the layers that an argument `recompute` stands for."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import keras

from tf_mixed.compare import layer_names
from tf_mixed.compat import keras_layers
from tf_mixed.errors import UserError

_MOST_STAGES = 4  # so few like layers may be towers or stages, with the real blocks inside


def chosen(model: keras.Layer, recompute: bool | Iterable[str | type]) -> list[keras.Layer]:
    if recompute is False:
        return []
    if recompute is True:
        found, cause = _repeated(model), "finds no repeated blocks"
    elif isinstance(recompute, Iterable | type):
        found, cause = layer_names.named(model, recompute, "recompute"), "matches no layer"
    else:
        raise TypeError(
            "`recompute` must be True, False, or layers by name or class. "
            f"Received: recompute={recompute!r}"
        )
    if recompute and not found:
        raise UserError(
            f"`recompute` {cause} in {model.name!r}. A block is a layer that holds other layers, "
            "such as a `keras.Sequential`. Group the layers so, build the model if its blocks are "
            "made in `build`, or pass the blocks' names or classes."
        )
    return found


def _repeated(parent: keras.Layer) -> list[keras.Layer]:
    """The outermost layers that hold others, and have a sibling of their class."""
    children = [x for x in keras_layers.child_layers(parent) if keras_layers.child_layers(x)]
    counts = collections.Counter(map(type, children))
    found = []
    for child in children:
        inner, count = _repeated(child), counts[type(child)]
        is_stage = count <= _MOST_STAGES and len(inner) > count
        found += inner if count == 1 or is_stage else [child]
    return found
