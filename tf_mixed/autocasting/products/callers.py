"""What the stack tells of the code that asks for a product.

One fact about a product's type comes from there: whether it is a step of one of TensorFlow's or
Keras's own routines. In eager execution nothing else shows that, short of a patch for each routine.
"""

from __future__ import annotations

import enum
import itertools
import sys
from collections.abc import Hashable, Iterator
from types import FrameType

import tensorflow as tf

from tf_mixed.compat import tf_tapes

_LIBRARIES = ("tensorflow.", "keras.src.backend.", "keras.src.ops.")
_NUMERICAL = (
    *(f"tensorflow.python.ops.{name}" for name in ("linalg", "image_ops", "signal")),
    *(f"keras.src.ops.{name}" for name in ("linalg", "image")),
)
_VECTORIZER = "tensorflow.python.ops.parallel_for.pfor"
_CUSTOM_GRADIENT = "tensorflow.python.ops.custom_gradient"
_LOOP = "tensorflow.python.ops.while_loop"


class Requester(enum.Enum):
    MODEL = enum.auto()
    NUMERICAL_ROUTINE = enum.auto()  # a solver, or an image or signal function
    TRANSFORMATION = enum.auto()  # TensorFlow differentiates or vectorizes an op that exists


def requester(caller: FrameType) -> Requester:
    """It reads only the libraries' frames, between the op's function and the model's code."""
    modules = map(_module, _stack(caller))
    library = list(itertools.takewhile(lambda name: name.startswith(_LIBRARIES), modules))
    if any(name == _VECTORIZER or name.endswith("_grad") for name in library):
        return Requester.TRANSFORMATION
    is_numerical = any(name.startswith(_NUMERICAL) for name in library)
    return Requester.NUMERICAL_ROUTINE if is_numerical else Requester.MODEL


# What follows serves only the summary.


def has_custom_gradient() -> bool:
    """Whether an op's own gradient goes unused, since a `tf.custom_gradient` is running."""
    frames = (frame for frame in _callers() if _module(frame) == _CUSTOM_GRADIENT)
    running = (x.f_locals["f"] for x in frames if x.f_code.co_name.endswith("_mode_decorator"))
    return not all(map(tf_tapes.recomputed_by, running))  # that does use the gradients of its ops


def place_in_loop() -> Hashable | None:
    """The same in each trip of an eager `tf.while_loop`, and None outside one."""
    frames = list(_callers()) if tf.executing_eagerly() else []
    is_in_loop = _LOOP in map(_module, frames)
    return tuple((frame.f_code, frame.f_lasti) for frame in frames) if is_in_loop else None


def _callers() -> Iterator[FrameType]:
    """Without the frame that asks. If that held itself, only a collection would free tensors."""
    return _stack(sys._getframe(2))  # noqa: SLF001


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
