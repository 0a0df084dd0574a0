"""Calls a block again in an eager backward pass, from the state in which it first ran.

The tape records the block as one op. Its inputs are all that the block has read of what the tape
follows, and its outputs are the block's results and added losses. The second call finds the
variables as they were, so it draws the same masks, and what it writes is taken back.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import keras
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting import handling
from tf_mixed.autocasting.recomputation import obstacles
from tf_mixed.compare import eager, modes, sampling
from tf_mixed.compat import keras_layers, patches, tf_tapes
from tf_mixed.errors import UserError

_SAMPLE, _TOLERANCE = 1024, 0.001  # a card's sums need not repeat exactly
_Losses = list[tuple[keras.Layer, Any]]
_LOSSES = contextvars.ContextVar[_Losses | None]("losses", default=None)


class _Pass(NamedTuple):
    results: Any
    losses: _Losses  # no layer has them yet

    def tensors(self) -> list[tf.Tensor]:
        flat = tf.nest.flatten([self.results, [x for _, x in self.losses]], expand_composites=True)
        return list(filter(obstacles.is_inexact, [*flat, *map(keras_layers.logits_of, flat)]))


def run(function: Callable[[], Any], arguments: Any, name: str) -> Any:
    """`arguments` are those to which `function` is bound."""
    block, watcher = _Block(function, arguments, name), obstacles.Watcher()
    try:
        with tf_tapes.not_recorded(), tf_tapes.reads() as reads:
            first = block.call(watcher.watching)
        watcher.require_repeatable(first.tensors())
        read = [*watcher.given.values(), *map(tf_tapes.watched_handle, reads.watched_variables())]
        if tf_tapes.has_tangent(read):
            raise obstacles.Obstacle("it is differentiated forward")
    except obstacles.Obstacle as obstacle:
        _give_up(name, str(obstacle), watcher.lasting)
        eager.restore(block.state)
        first = block.call()
    else:
        sources = list({id(x): x for x in read if tf_tapes.is_recorded([x])}.values())
        places = {id(x): place for place, x in enumerate(first.tensors()) if id(x) in watcher.made}
        block.record(first, list(places.values()), sources)
    for layer, loss in first.losses:
        layer.add_loss(loss)
    return first.results


def _give_up(name: str, obstacle: str, lasting_op: str) -> None:
    if lasting_op:
        raise UserError(
            f"{name} cannot be recomputed in eager execution, because its op {lasting_op} must not "
            "run twice. Move that op out of it, or train in a graph, as `fit` does."
        ) from None
    warnings.warn(
        f"{name} keeps its activations in eager execution, because {obstacle}. Its gradients are "
        "right. To save memory, train it in a graph, as `fit` does.",
        stacklevel=2,
    )


@final
class _Block:
    """Each call sees the settings that held when it was made, such as `training` and the masks.

    Attributes:
        state: Of the variables that its latest call has used, from before that call.
    """

    def __init__(self, function: Callable[[], Any], arguments: Any, name: str) -> None:
        self._function, self._name, self._rewind = function, name, handling.bookmark()
        self._context, self.state = contextvars.copy_context(), eager.Saved()
        self._of_keras = keras_layers.call_context(arguments)

    def call(self, around: Callable[[], Any] = contextlib.nullcontext) -> _Pass:
        self._rewind()
        with self._of_keras(), patches.installed(patches.ADD_LOSS, _collecting):
            return self._context.copy().run(self._in_context, around)

    def _in_context(self, around: Callable[[], Any]) -> _Pass:
        with (
            scopes.assigned(_LOSSES, losses := _Losses()),
            eager.variables_saved() as self.state,
            modes.as_training(),
            around(),
        ):
            return _Pass(self._function(), losses)

    def record(self, first: _Pass, places: Sequence[int], sources: Sequence[tf.Tensor]) -> None:
        outputs, state = list(map(first.tensors().__getitem__, places)), self.state
        expected, reached = list(map(_sample, outputs)), set[int]()

        def reach(number: int, upstream: tf.Tensor) -> list[tf.Tensor]:
            reached.add(number)
            return [upstream]

        def gradients(*upstream: tf.Tensor) -> Any:
            used, go_on = sorted(reached), self._context.run(handling.bookmark)
            reached.clear()
            with eager.set_back_to(state), tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                tensors = self.call().tensors()
            go_on()
            again = [tensors[place] for place in places if place < len(tensors)]
            self._require_same(list(map(_sample, again)), expected)
            return tape.gradient([again[i] for i in used], sources, [upstream[i] for i in used])

        # A tape hands zeros to an unused output, and a weight that only it needs must get None.
        with tf_tapes.not_recorded():
            inner = list(map(tf.identity, outputs))
        tf_tapes.record_op("TfMixedBlock", inner, sources, gradients)
        for i, output in enumerate(outputs):
            tf_tapes.record_op("TfMixed", [output], [inner[i]], functools.partial(reach, i))

    def _require_same(self, found: Sequence[Any], expected: Sequence[Any]) -> None:
        errors = map(sampling.error, found, expected)
        if len(found) != len(expected) or any(error > _TOLERANCE for error in errors):
            raise UserError(
                f"{self._name} gave other results when it was recomputed, so its gradients would "
                "be wrong. It may draw from Python's or NumPy's generator, or keep state in "
                "Python. Use `keras.random` and variables, or do not recompute it."
            )


def _sample(tensor: tf.Tensor) -> Any:
    with tf_tapes.not_recorded():
        entries = sampling.sample(tf.math.real(tensor), _SAMPLE)
        return sampling.as_compared(tf.cast(entries, tf.float32).numpy())


def _collecting(add_loss: Callable[..., None]) -> Callable[..., None]:
    def collect(layer: keras.Layer, loss: Any) -> None:
        if (losses := _LOSSES.get()) is None or not tf.executing_eagerly():
            return add_loss(layer, loss)
        return losses.append((layer, loss))

    return collect
