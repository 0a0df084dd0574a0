"""x"""

from __future__ import annotations

import inspect
import itertools
import traceback
import types
from collections.abc import Hashable
from typing import NamedTuple

import tensorflow as tf

_LIBRARIES = ("tensorflow.", "keras.src.backend.", "keras.src.ops.")
_NUMERICAL = (
    *(f"tensorflow.python.ops.{name}" for name in ("linalg", "image_ops", "signal")),
    *(f"keras.src.ops.{name}" for name in ("linalg", "image")),
)
_VECTORIZER = "tensorflow.python.ops.parallel_for.pfor"
_CUSTOM_GRADIENT = "tensorflow.python.ops.custom_gradient"
_LOOP = "tensorflow.python.ops.while_loop"


class Caller(NamedTuple):
    """Who asks for an op, by the stack of the current thread."""

    is_numerical_routine: bool  # a solver, or an image or signal function
    is_transformation: bool  # TensorFlow differentiates or vectorizes an op that exists already
    has_custom_gradient: bool  # so the op's own gradient is not used
    place_in_loop: Hashable | None  # the same in each trip of an eager `tf.while_loop`


def caller() -> Caller:
    """Describes who asked for the op that this package has intercepted."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    frames = list(itertools.dropwhile(lambda f: _module(f).startswith("tf_mixed."), stack))
    modules = list(map(_module, frames))
    library = list(itertools.takewhile(lambda name: name.startswith(_LIBRARIES), modules))

    has_custom_gradient = _CUSTOM_GRADIENT in modules
    if has_custom_gradient:
        depth = modules.index(_CUSTOM_GRADIENT)
        # `tf.recompute_grad` runs a layer again, and then does use the gradients of its ops.
        is_recomputed = frames[depth].f_code.co_name.startswith("inner")
        has_custom_gradient = not (
            is_recomputed and "tf_mixed.autocasting.marking" in modules[:depth]
        )
    is_in_loop = tf.executing_eagerly() and _LOOP in modules
    return Caller(
        any(name.startswith(_NUMERICAL) for name in library),
        any(name == _VECTORIZER or name.endswith("_grad") for name in library),
        has_custom_gradient,
        tuple((frame.f_code, frame.f_lasti) for frame in frames) if is_in_loop else None,
    )


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
