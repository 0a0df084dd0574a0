"""The forms that the guarded update could take under XLA."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf

from tf_mixed.optimizers import guard

FORMS = ("loop", "conditional", "select")


def using(form: str, state: Callable[[], Sequence[Any]]) -> contextlib.AbstractContextManager:
    """Swaps the form while a step is traced. `state` lists the variables that the update writes."""

    def select(predicate: tf.Tensor, update: Callable[[], object]) -> None:
        old = [tf.identity(variable.value) for variable in state()]
        update()
        for variable, value in zip(state(), old, strict=True):
            variable.assign(tf.where(predicate, variable.value, value))

    forms = {"loop": guard.by_loop, "conditional": guard.by_conditional, "select": select}
    return mock.patch.object(guard, "by_loop", forms[form])
