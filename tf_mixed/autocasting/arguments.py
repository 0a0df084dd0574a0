"""The calls of `autocast` behind a model, as plain data for a file or for another rank."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from tf_mixed.autocasting import marking
from tf_mixed.compat import keras_layers
from tf_mixed.errors import UserError

Arguments = dict[str, Any]


def of(layer: keras.Layer) -> Arguments:
    """`dtype`, `check` and `products` if it was given to `autocast`, and each that names it."""
    return marking.call_of(layer) | dict.fromkeys(sorted(marking.choices_of(layer)), True)


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """A sequential model gets its input layer only when it is built."""
    return [x for x in keras_layers.all_layers(model) if not isinstance(x, keras.layers.InputLayer)]


def of_all(model: keras.Layer) -> list[Arguments]:
    return list(map(of, layers_of(model))) if marking.is_on(model) else []


def kept_in(model: keras.Layer) -> dict[int, list[tuple[int, bool]]]:
    """The products that the check has moved, by the positions of their layers."""
    return {i: kept for i, layer in enumerate(layers_of(model)) if (kept := marking.kept_of(layer))}


def keep_all(model: keras.Layer, of_ranks: Iterable[dict[int, Any]]) -> None:
    """Takes each rank's `kept_in`."""
    for kept in of_ranks:
        for position, layer in enumerate(layers_of(model)):
            marking.restore_kept(layer, kept.get(position, ()))


def require_alike(ranks: Sequence[tuple[int, list[Arguments]]]) -> None:
    """Takes each rank with its `of_all`. One that has not built its model may lack some layers."""
    has_all = len({len(theirs) for _, theirs in ranks}) == 1
    (first, usual), *others = ((rank, _text(theirs, has_all)) for rank, theirs in ranks)
    for rank, text in others:
        if text != usual:
            raise UserError(
                f"The ranks differ in `autocast`: rank {first} has {usual}, and rank {rank} has "
                f"{text}. Call it on every rank, with the same arguments."
            )


def _text(layers: list[Arguments], with_places: bool) -> str:
    calls = [
        f"autocast(dtype={x['dtype']!r}, check={x['check']}, products={x['products']!r})"
        + f" on its layer {place}" * (with_places and place > 0)
        for place, x in enumerate(layers)
        if "dtype" in x
    ]
    kept = [place for place, x in enumerate(layers) if with_places and "keep_float32" in x]
    return " and ".join([*calls, *[f"its layers {kept} in `keep_float32`"] * bool(kept)]) or "none"
