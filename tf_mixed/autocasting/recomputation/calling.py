"""Runs a block so that it will be recomputed, and has `keras.remat` do the same."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_mixed.autocasting import occasions
from tf_mixed.autocasting.products import calls
from tf_mixed.autocasting.recomputation import in_eager, in_graph
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, patches, tf_tapes


def recomputed(function: Callable[[], Any], arguments: Any, name: str) -> Any:
    """Calls it. `arguments` are those to which it is bound."""
    if not tf_tapes.is_recording():
        return function()
    if not tf.executing_eagerly():
        return in_graph.run(function)
    if keras_layers.in_stateless_scope():
        return function()  # its updates are not in variables, and could not be taken back
    return in_eager.run(function, arguments, name)


def take_over_remat(is_marked: Callable[[Any], bool]) -> None:
    """`keras.remat` is `tf.recompute_grad`, and may have wrapped a function before `autocast`."""
    for target in patches.CUSTOM_GRADIENTS:
        patches.install(target, functools.partial(_diverting, is_marked))


def _diverting(is_marked: Callable[[Any], bool], original: Callable[..., Any]) -> Any:
    @tf.autograph.experimental.do_not_convert
    def call(wrapped: Any, args: Any, kwargs: Any) -> Any:
        if (function := tf_tapes.recomputed_by(wrapped)) is not None:
            is_inside = calls.is_handled() or occasions.current() or modes.current().is_isolated
            if is_inside or is_marked(inspect.unwrap(function, stop=is_marked)):
                name = f"The function {getattr(function, '__qualname__', function)!r}"
                return recomputed(
                    functools.partial(function, *args, **kwargs), (args, kwargs), name
                )
        return original(wrapped, args, kwargs)

    return call
