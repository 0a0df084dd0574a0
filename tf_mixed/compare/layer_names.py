"""The names by which a model's layers are shown to users, and chosen by them."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import keras

from tf_mixed.compat import keras_layers
from tf_mixed.errors import UserError


def layer_paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """Each layer inside `model`, named as in the paths of its weights, and so in `layer_scales`.

    Where that gives two layers one name, their `nested_paths` serve.
    """
    nested, paths = nested_paths(model), dict[keras.Layer, str]()
    for parent in (model, *nested):
        children = [x for x in keras_layers.child_layers(parent) if x not in paths]
        # A layer that has nothing to build may have no path. It gets one like its siblings'.
        prefix, slash, _ = next((x.path for x in children if x.path), "").rpartition("/")
        for layer in children:
            of_weights = (w.path.rpartition("/")[0] for w in keras_layers.own_weights(layer))
            paths[layer] = next(of_weights, None) or layer.path or prefix + slash + layer.name
    counts = collections.Counter(paths.values())
    return {x: paths[x] if counts[paths[x]] == 1 else path for x, path in nested.items()}


def paths_with_model(model: keras.Layer) -> dict[keras.Layer, str]:
    """The model itself, by its name, and then its `layer_paths`."""
    return {model: model.name, **layer_paths(model)}


def nested_paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """Each layer inside `model`, with its name after those of the layers that hold it."""
    paths: dict[keras.Layer, str] = {}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in keras_layers.child_layers(parent):
            if layer not in paths:
                paths[layer] = prefix + layer.name
                visit(layer, f"{paths[layer]}/")

    visit(model, "")
    return paths


def named(
    model: keras.Layer, wanted: Iterable[str | type] | type, argument: str = "keep_float32"
) -> list[keras.Layer]:
    """The layers that an argument stands for, which takes them by name or class."""
    nested, paths, found = nested_paths(model), layer_paths(model), []
    for item in [wanted] if isinstance(wanted, str | type) else wanted:
        if isinstance(item, type):
            found += [layer for layer in paths if isinstance(layer, item)]
        elif matches := [
            x for x in paths if item in (x, x.name, paths[x], nested[x], type(x).__name__)
        ]:
            found += matches
        else:
            raise UserError(
                f"`{argument}` names {item!r}, and the model has no such layer. Pass a name "
                "that `model.summary(expand_nested=True)` shows, or a layer class."
            )
    return found
