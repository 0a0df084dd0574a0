"""Keeps frozen weights in 16 bits, in a model that computes in float32.

While a layer runs under `autocast`, such a weight reads as a float32 tensor. That tensor knows its
16-bit form, so `stored_products.py` can multiply by that instead, and a graph never computes it.

A weight that trains is *promoted*: its Keras variable gets a float32 one of TensorFlow's. That must
wait until training begins, since a user may still freeze the model, or enable LoRA.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from tf_mixed import scopes, transactions
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, patches, tf_graphs, tf_tapes, tf_traces
from tf_mixed.graph import self_scaled

DTYPES = ("float16", "bfloat16")
_FEW_ENTRIES = 2**24
_NARROW = "_tf_mixed_narrow"  # the attribute of a widened tensor
# What the running layer has read, so that eager code widens each weight once. None outside a layer.
_READS = contextvars.ContextVar[dict[Hashable, tf.Tensor] | None]("reads", default=None)


class _NarrowForm(NamedTuple):
    dtype: str
    make: Callable[[], tf.Tensor]


class StoredVariable(keras.Variable):
    """A 16-bit weight. Outside the layers of its model, it is a plain variable."""

    @property
    def value(self) -> Any:
        value, reads = super().value, _READS.get()
        if reads is None:
            return value
        if not isinstance(value, tf.Variable):  # a stateless scope has replaced it
            return tf.cast(value, tf.float32)
        if (key := (id(self), tf_graphs.current_graph())) not in reads:
            reads[key] = _widened(value.value)
        return reads[key]

    @property
    def dtype(self) -> str:
        return str(super().dtype) if _READS.get() is None else "float32"

    @property
    def handle(self) -> tf.Tensor:
        return self._value.handle

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """`tf.gather` calls this, so that an embedding widens only the rows that it looks up."""
        if _READS.get() is None or not isinstance(variable := super().value, tf.Variable):
            return tf.gather(self.value, indices, name=name)
        return _widened(lambda: variable.sparse_read(indices), is_weight=False)

    def assign(self, value: Any) -> Any:
        """What a layer writes is its state, and rounding would stall a moving average."""
        if _READS.get() is not None and not modes.is_dry_run():
            promote([self])
        return keras.Variable.assign(self, value)


def _widened(read: Callable[[], tf.Tensor], is_weight: bool = True) -> tf.Tensor:
    # Unrecorded, or a tape would keep the float32 tensor for a gradient that nobody wants.
    with tf_tapes.not_recorded(), tf.name_scope(self_scaled.SELF_SCALED):
        wide = tf.cast(narrow := tf.stop_gradient(read()), tf.float32)
    if is_weight:
        setattr(wide, _NARROW, _NarrowForm(narrow.dtype.name, lambda: narrow))
    return wide


def stored_dtype(tensor: Any) -> str:
    """Empty unless it is a stored weight, perhaps reshaped or transposed."""
    return str(getattr(tensor, _NARROW).dtype) if hasattr(tensor, _NARROW) else ""


def narrow_form(tensor: tf.Tensor) -> tf.Tensor:
    with tf.name_scope(self_scaled.SELF_SCALED):
        return getattr(tensor, _NARROW).make()


def store(variable: keras.Variable) -> None:
    _install()
    _set_class(variable, StoredVariable)


def _set_class(variable: keras.Variable, kind: type) -> None:
    transactions.on_undo(_set_class, variable, type(variable))
    variable.__class__ = kind


@contextlib.contextmanager
def read_as_float32(layer: keras.Layer) -> Iterator[None]:
    """Goes around a layer's call. Under a gradient tape, training has begun."""
    if _READS.get() is None and record.could_possibly_record() and not modes.is_dry_run():
        promote_trained(layer)
    with scopes.assigned(_READS, {}):
        yield


def stored_weights(model: keras.Layer) -> list[keras.Variable]:
    weights = model.weights if _install.cache_info().currsize else []  # spares most programs a walk
    return [weight for weight in weights if isinstance(weight, StoredVariable)]


def promote_trained(model: keras.Layer) -> None:
    """Promotes the trainable weights, and the statistics that trainable layers keep."""
    if stored_weights(model):
        promote(model.trainable_weights)
        for layer in keras_layers.all_layers(model):
            if layer.trainable and not layer.quantization_mode:
                promote(w for w in keras_layers.own_statistics(layer) if len(w.shape) <= 1)


def is_cheap_to_promote(model: keras.Layer) -> bool:
    """Whether the trainable weights are few, or no more than the frozen ones."""
    trainable, frozen = (
        sum(math.prod(w.shape) for w in stored_weights(model) if w.trainable == wanted)
        for wanted in (True, False)
    )
    return trainable <= max(frozen, _FEW_ENTRIES)


def promote(variables: Iterable[Any]) -> None:
    for variable in variables:
        if isinstance(variable, StoredVariable):
            _set_class(variable, keras.Variable)
            _widen(variable)


def _widen(variable: keras.Variable) -> None:
    """Gives it a float32 variable of TensorFlow's in place of its own, even during a trace."""
    old = variable._value  # noqa: SLF001
    if graph := tf_graphs.function_graph():  # the trace may have read it, and will still run once
        graph.add_to_collection("tf_mixed_replaced", old)
    transactions.on_undo(variable.__dict__.update, dict(variable.__dict__))
    strategy = None if tf.distribute.has_strategy() else getattr(old, "distribute_strategy", None)
    scope = strategy.scope() if strategy else contextlib.nullcontext()
    with tf.init_scope(), tf_tapes.not_recorded(), tf_traces.without_retracing(), scope:
        variable._dtype = "float32"  # noqa: SLF001
        variable._initialize(tf.cast(getattr(old, "values", [old])[0], tf.float32))  # noqa: SLF001
    tf_traces.note_replacement(old, variable._value)  # noqa: SLF001


@functools.cache
def _install() -> None:
    for op_type in ("Reshape", "Transpose"):
        patches.install(op_type, _passing_narrow_form)
    patches.install(patches.OPTIMIZER_BUILD, _promoting_first)


def _promoting_first(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_for_float32(optimizer: keras.Optimizer, variables: Any) -> Any:
        promote(variables)
        return build(optimizer, variables)

    return build_for_float32


def _passing_narrow_form(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> tf.Tensor:
        if _READS.get() is None or not args:
            return function(*args, **kwargs)
        first = args[0].value if isinstance(args[0], StoredVariable) else args[0]
        result = function(first, *args[1:], **kwargs)
        if dtype := stored_dtype(first):
            unnamed = {key: value for key, value in kwargs.items() if key != "name"}
            # The new form must not hold on to `args`, which has the float32 tensor.
            make, second = getattr(first, _NARROW).make, args[1:2]
            setattr(
                result, _NARROW, _NarrowForm(dtype, lambda: function(make(), *second, **unnamed))
            )
        return result

    return wrapper
