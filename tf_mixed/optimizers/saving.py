"""The saved form of an optimizer's state, in `.keras` files, weight files and pickles.

Format 1 is one flat store:

    format_version   1
    inner_class      the inner optimizer's class and its bases, as UTF-8, separated by spaces
    built            whether the optimizer had been built
    own.<name>       each of the wrapper's variables
    inner.<index>    each entry of `inner_optimizer.variables`

Format 2 also has the entries `own.<name>` of `memory.NAMES`. A state without those is written as
format 1, so that earlier releases can read it.

Keras's own optimizers number their entries instead. Those are read too.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tf_mixed.optimizers import memory

FORMAT_VERSION = 2


class MismatchError(ValueError):
    """A saved state is not one of this optimizer and model."""


@dataclass
class SavedState:
    own: dict[str, np.ndarray]
    inner: list[np.ndarray]
    built: bool = True
    inner_class: tuple[str, ...] = ()

    @classmethod
    def of(cls, own: Mapping[str, keras.Variable], inner: keras.Optimizer) -> SavedState:
        values = {name: variable.numpy() for name, variable in own.items()}
        return cls(values, [v.numpy() for v in inner.variables], inner.built, _lineage(inner))

    def write(self, store: Any) -> None:
        store["format_version"] = np.int64(1 if self.own.keys().isdisjoint(memory.NAMES) else 2)
        store["inner_class"] = np.frombuffer(" ".join(self.inner_class).encode(), np.uint8)
        store["built"] = np.int64(self.built)
        for name, value in self.own.items():
            store[f"own.{name}"] = value
        for index, value in enumerate(self.inner):
            store[f"inner.{index}"] = value

    @classmethod
    def read(cls, store: Any) -> SavedState:
        entries = {key: np.array(store[key]) for key in store.keys()}  # noqa: SIM118
        if "format_version" not in entries:
            return cls._from_keras([entries[str(i)] for i in range(len(entries))])
        if entries["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The optimizer state has format version {entries['format_version']}, but this "
                f"tf_mixed reads versions up to {FORMAT_VERSION}. Upgrade tf-mixed."
            )
        count = sum(key.startswith("inner.") for key in entries)
        return cls(
            {k.removeprefix("own."): v for k, v in entries.items() if k.startswith("own.")},
            [entries[f"inner.{index}"] for index in range(count)],
            bool(entries["built"]),
            tuple(entries["inner_class"].tobytes().decode().split()),
        )

    @classmethod
    def _from_keras(cls, values: list[np.ndarray]) -> SavedState:
        # Stock's wrapper starts with two unused scalars, its counter and its scale. Then comes
        # the inner optimizer's step count. A bare optimizer never has these kinds in this order.
        if [value.dtype.kind for value in values[:5]] == list("ififi") and values[1] == 0:
            scale = values[3]
            own = {"step_counter": values[2], "dynamic_scale": scale, "last_good_scale": scale}
            return cls(own if 0 < scale < np.inf else {}, values[4:])
        return cls({}, values)

    def restore(self, own: Mapping[str, keras.Variable], inner: keras.Optimizer, to: str) -> None:
        """Assigns all of it, or with a warning none. `to` names the wrapper."""
        try:
            pairs = self._assignments(own, inner)
        except MismatchError as error:
            # Not an error, as in Keras: weights are often loaded for another optimizer on purpose.
            warnings.warn(
                f"The saved optimizer state does not fit: {error}. None of it was loaded. To "
                "resume training, use the same inner optimizer and the same trainable layers.",
                stacklevel=3,
            )
            return
        for variable, value in pairs:
            variable.assign(value)
        if unused := sorted(set(self.own) - set(own)):
            warnings.warn(
                f"The saved optimizer state also holds {unused}, for which {to} has no use. The "
                "rest was loaded.",
                stacklevel=3,
            )

    def _assignments(
        self, own: Mapping[str, keras.Variable], inner: keras.Optimizer
    ) -> list[tuple[keras.Variable, np.ndarray]]:
        """The (variable, value) pairs that restore this state, all checked beforehand."""
        if self.inner_class and not set(self.inner_class) & set(_lineage(inner)):
            raise MismatchError(
                f"it belongs to {self.inner_class[0]}, and the inner optimizer is "
                f"{type(inner).__name__}"
            )
        targets = inner.variables if self.built else inner.variables[: len(self.inner)]
        shared = [name for name in own if name in self.own]
        return [
            *_checked_pairs(targets, self.inner),
            *_checked_pairs([own[name] for name in shared], [self.own[name] for name in shared]),
        ]


def set_all(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    try:
        pairs = _checked_pairs(variables, values)
    except MismatchError as error:
        raise ValueError(
            f"The list given to `set_weights()` does not fit: {error}. Pass the values of "
            "`variables` from an optimizer of the same kind, built for the same model."
        ) from None
    for variable, value in pairs:
        variable.assign(value)


def _checked_pairs(
    variables: Sequence[keras.Variable], values: Sequence[Any]
) -> list[tuple[keras.Variable, Any]]:
    if len(variables) != len(values):
        raise MismatchError(
            f"it has {len(values)} arrays where the optimizer has {len(variables)} variables"
        )
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != tuple(np.shape(value)):
            raise MismatchError(
                f"it has shape {tuple(np.shape(value))} for '{variable.path}', which has shape "
                f"{tuple(variable.shape)}"
            )
    return list(zip(variables, values, strict=True))


def _lineage(optimizer: keras.Optimizer) -> tuple[str, ...]:
    classes = type(optimizer).__mro__
    return tuple(c.__name__ for c in classes[: classes.index(keras.Optimizer)])
