"""The saved form of an optimizer's state, in `.keras` files, weight files and pickles.

Format 1 is one flat store:

    format_version   1
    inner_class      the inner optimizer's class and its bases, as UTF-8, separated by spaces
    built            whether the optimizer had been built
    own.<name>       each of the wrapper's variables
    inner.<index>    each entry of `inner_optimizer.variables`

Format 2 also has the scales' history of `autocast`'s delayed scaling:

    own.operand_levels   a row of divisors for each role of an operand, and a row that is 1 for each
                         product that is measured for good, or 2 if its gradient also narrows anew
    own.retake_history   the retaken steps, their debt, and the latest of them

A state without those is written as format 1.

Keras's own optimizers number their entries instead. Those are read too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

FORMAT_VERSION = 2
SCALE_HISTORY = DIVISORS, RETAKES = ("operand_levels", "retake_history")
MAX_PRODUCTS = 1024  # of one step, that have a history
_ROLES = 3  # a product's two operands, and its gradient

Pairs = list[tuple[keras.Variable, Any]]


class MismatchError(ValueError):
    """A saved state is not one of this optimizer and model."""


@dataclasses.dataclass
class SavedState:
    own: dict[str, np.ndarray]
    inner: list[np.ndarray]
    built: bool = True
    inner_class: tuple[str, ...] = ()

    @classmethod
    def of(cls, own: Mapping[str, keras.Variable], inner: keras.Optimizer) -> SavedState:
        values = {name: variable.numpy() for name, variable in own.items()}
        return cls(values, [v.numpy() for v in inner.variables], inner.built, _lineage(inner))

    @property
    def has_scale_history(self) -> bool:
        return not self.own.keys().isdisjoint(SCALE_HISTORY)

    def write(self, store: Any) -> None:
        store["format_version"] = np.int64(2 if self.has_scale_history else 1)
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
        """Assigns all of it, or none and raises a `MismatchError`. `to` names the wrapper."""
        self.check_class(inner)
        targets = inner.variables if self.built else inner.variables[: len(self.inner)]
        _assign([*_checked_pairs(targets, self.inner), *self.own_pairs(own)])
        if unused := sorted(set(self.own) - set(own)):
            warnings.warn(
                f"The saved optimizer state also holds {unused}, for which {to} has no use. The "
                "rest was loaded.",
                stacklevel=3,
            )

    def check_class(self, inner: keras.Optimizer) -> None:
        if self.inner_class and not set(self.inner_class) & set(_lineage(inner)):
            raise MismatchError(
                f"it belongs to {self.inner_class[0]}, and the inner optimizer is "
                f"{type(inner).__name__}"
            )

    def own_pairs(self, own: Mapping[str, keras.Variable]) -> Pairs:
        shared = [name for name in own if name in self.own]
        return _checked_pairs([own[name] for name in shared], [self.own[name] for name in shared])


def new_scale_history() -> dict[str, tf.Tensor]:
    divisors = tf.concat([tf.ones([_ROLES, MAX_PRODUCTS]), tf.zeros([1, MAX_PRODUCTS])], 0)
    return {DIVISORS: divisors, RETAKES: tf.zeros([3], tf.int64)}


class PendingState:
    """A state that was loaded into an optimizer before its `build`.

    The variables that exist already, such as the learning rate, get their values at once and hold
    them from then on. So the user reads what was loaded, and what the user sets survives `build`.
    """

    def __init__(
        self, state: SavedState, own: Mapping[str, keras.Variable], inner: keras.Optimizer
    ) -> None:
        state.check_class(inner)
        self._state, self._own, self._inner = state, dict(own), inner
        self._by_position = _positions(inner.variables, state.inner)
        pairs = [(variable, state.inner[i]) for i, variable in self._by_position.items()]
        pairs += state.own_pairs(own)
        earlier = [variable.numpy() for variable, _ in pairs]
        _assign(pairs)
        self._changes = [(v, old, v.numpy()) for (v, _), old in zip(pairs, earlier, strict=True)]

    def current(self) -> SavedState:
        """With all that was set since. A schedule in place of the rate removes a variable."""
        own = {name: variable.numpy() for name, variable in self._own.items()}
        inner, present = [], set(map(id, self._inner.variables))
        for position, value in enumerate(self._state.inner):
            if (variable := self._by_position.get(position)) is None:
                inner.append(value)
            elif id(variable) in present:
                inner.append(variable.numpy())
        return dataclasses.replace(self._state, own=self._state.own | own, inner=inner)

    def keep(self, name: str) -> None:
        """The variable of this name was set by hand, perhaps to the value that was loaded."""
        self._changes = [change for change in self._changes if change[0].name != name]

    def take_back(self) -> None:
        """Returns each variable to its value before the load, unless it was set since."""
        _assign([(v, old) for v, old, loaded in self._changes if np.array_equal(v.numpy(), loaded)])


def _positions(
    variables: Sequence[keras.Variable], values: Sequence[np.ndarray]
) -> dict[int, keras.Variable]:
    """Each variable takes the next value of its shape and kind.

    They need not be the first values: a `MultiOptimizer` lists its members one after another.
    """
    found, remaining = {}, enumerate(values)
    for variable in variables:
        form = (tuple(variable.shape), "int" in variable.dtype)
        fitting = (i for i, value in remaining if (value.shape, value.dtype.kind in "iu") == form)
        if (position := next(fitting, None)) is None:
            raise MismatchError(f"it has no value for '{variable.path}'")
        found[position] = variable
    return found


@contextlib.contextmanager
def warning_of_mismatch(take_back: Callable[[], None] = lambda: None) -> Iterator[None]:
    """It is no error, as in Keras: weights are often loaded for another optimizer on purpose."""
    try:
        yield
    except MismatchError as error:
        take_back()
        warnings.warn(
            f"The saved optimizer state does not fit: {error}. None of it was loaded. To "
            "resume training, use the same inner optimizer and the same trainable layers.",
            stacklevel=4,
        )


def set_all(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    try:
        pairs = _checked_pairs(variables, values)
    except MismatchError as error:
        raise ValueError(
            f"The list given to `set_weights()` does not fit: {error}. Pass the values of "
            "`variables` from an optimizer of the same kind, built for the same model."
        ) from None
    _assign(pairs)


def _assign(pairs: Pairs) -> None:
    for variable, value in pairs:
        variable.assign(value)


def _checked_pairs(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Pairs:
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


def track_in_checkpoints(owner: Any, name: str, variable: keras.Variable) -> None:
    """Makes `variable` part of what `tf.train.Checkpoint` saves and restores for `owner`."""
    owner._track_trackable(variable, name=name, overwrite=True)  # noqa: SLF001


def export_with(owner: Any, variables: Callable[[], Sequence[tf.Variable]]) -> None:
    """Has a SavedModel hold variables that its functions capture. Checkpoints leave them out."""

    def children(save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        found = dict(type(owner)._trackable_children(owner, save_type, **kwargs))  # noqa: SLF001
        if save_type == "savedmodel":
            found.update({f"scratch_{i}": variable for i, variable in enumerate(variables())})
        return found

    vars(owner)["_trackable_children"] = children
