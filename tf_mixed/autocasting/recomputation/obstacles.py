"""Watches the first eager call of a block, which no tape records, for what rules out a second."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.compat import patches, tf_graphs, tf_tapes
from tf_mixed.graph import effects

_IS_WATCHED = contextvars.ContextVar("is_watched", default=False)


class Obstacle(BaseException):
    """Ends the call, and says why. It is no `Exception`, so that the block's handlers let it by."""


@final
class Watcher:
    """What the call does, op by op.

    Attributes:
        given: The tensors that it reads and has not made, by their ids.
        made: Those that it has made and that are still alive.
        lasting: The type of an op that has changed an iterator, a table or the like, if any.
    """

    def __init__(self) -> None:
        self.given: dict[int, tf.Tensor] = {}
        self.made = weakref.WeakValueDictionary[int, tf.Tensor]()
        self.lasting = self._unrepeatable = ""
        self._is_mere_read: dict[int, bool] = {}  # a layer may well keep its weight, even widened

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for target in patches.TAPE_ENTRIES:
                stack.enter_context(patches.installed(target, _refusing_tapes))
            stack.enter_context(patches.installed(patches.EAGER_CALL, _refusing_state))
            with scopes.assigned(_IS_WATCHED, True), tf_tapes.after_each_op(self._note):
                yield

    def require_repeatable(self, outputs: Sequence[tf.Tensor]) -> None:
        """A loss might use a tensor that was left behind, and would get no gradient from it."""
        if self._unrepeatable:
            raise Obstacle(f"it runs {self._unrepeatable}, which cannot be repeated")
        alive = {key for key, x in self.made.items() if is_inexact(x)}
        if any(not self._is_mere_read[key] for key in alive - set(map(id, outputs))):
            raise Obstacle("it leaves a tensor behind, as in an attribute")

    def _note(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[tf.Tensor]) -> None:
        tensors = [x for x in inputs if isinstance(x, tf.Tensor) and _may_have_gradient(x)]
        if effects.cannot_be_repeated(op_type, inputs):
            self._unrepeatable = op_type
            self.lasting = op_type if any(x.dtype == tf.resource for x in tensors) else self.lasting
        self.given |= {id(x): x for x in tensors if id(x) not in self.made}
        self.made.update({id(x): x for x in outputs if _may_have_gradient(x)})
        is_read = op_type in ("ReadVariableOp", "StopGradient")
        is_read |= op_type == "Cast" and self._is_mere_read.get(id(inputs[0]), False)
        self._is_mere_read |= dict.fromkeys(map(id, outputs), is_read)


def is_inexact(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def _may_have_gradient(tensor: tf.Tensor) -> bool:
    return is_inexact(tensor) or tensor.dtype in (tf.resource, tf.variant)


def _refusing_tapes(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One that is opened in the call would record nothing either."""

    def refusing(tape: Any) -> Any:
        if _IS_WATCHED.get() and tf.executing_eagerly():
            raise Obstacle("it takes a derivative itself")
        return enter(tape)

    return refusing


def _refusing_state(call: Callable[..., Any]) -> Callable[..., Any]:
    """What a traced function writes to variables could not be taken back."""

    def refusing(context: Any, name: bytes, *args: Any, **kwargs: Any) -> Any:
        if _IS_WATCHED.get() and tf_graphs.is_stateful_type(name.decode()):
            raise Obstacle("it calls a `tf.function` that has state")
        return call(context, name, *args, **kwargs)

    return refusing
