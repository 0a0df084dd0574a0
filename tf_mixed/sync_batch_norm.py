"""Batch normalization over all Horovod ranks. It imports, and so loads, without Horovod."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from tf_mixed import floats, world
from tf_mixed.compare import modes
from tf_mixed.compat import patches, tf_traces


@dataclasses.dataclass
class _Joining:
    name: str = ""  # of its collectives, by which the ranks match their layers
    is_loaded: bool = False
    team: Any = None  # if it is not all ranks


_LAYERS = weakref.WeakKeyDictionary[BatchNormalization, _Joining]()
_LATEST_NAMES: dict[str, str] = {}  # of collectives, by the name of their layer


@keras.saving.register_keras_serializable(package="tf_mixed")
class SyncBatchNormalization(BatchNormalization):
    """`keras.layers.BatchNormalization`, with the statistics of all ranks' batches joined.

    Batches may differ in size. Without `hvd.init()` it is the ordinary layer.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization does not support `fused`. Leave it out.")
        super().__init__(**kwargs)
        if not hasattr(super(), "_moments"):
            raise RuntimeError(
                f"SyncBatchNormalization cannot work with Keras {keras.__version__}, whose batch "
                "normalization has changed. Upgrade tf-mixed."
            )
        install()
        _joining(self)


def install() -> None:
    """From here on, Keras's own `synchronized=True` spans the ranks too."""
    patches.install(patches.MOMENTS, _over_ranks)
    patches.install(patches.NORM_LOAD, _noting_load)


def _noting_load(load: Callable[..., None]) -> Callable[..., None]:
    def load_and_note(layer: BatchNormalization, store: Any) -> None:
        load(layer, store)
        if is_synchronized(layer):
            _joining(layer).is_loaded = True

    return load_and_note


def is_synchronized(layer: keras.Layer) -> bool:
    is_asked = isinstance(layer, BatchNormalization) and layer.synchronized
    return is_asked or isinstance(layer, SyncBatchNormalization)


def join_over(team: Any, layers: Iterable[keras.Layer]) -> None:
    """Keras's layers span the ranks that train them together."""
    install()
    for layer in filter(is_synchronized, layers):
        if not isinstance(layer, SyncBatchNormalization):
            _joining(layer).team = team


def collective_name(layer: BatchNormalization) -> str:
    return _joining(layer).name


def name_collective(layer: BatchNormalization, name: str) -> None:
    if collective_name(layer):
        tf_traces.retrace_users_of(layer.weights)
    _joining(layer).name = _LATEST_NAMES[layer.name] = name


def _joining(layer: BatchNormalization) -> _Joining:
    return _LAYERS.setdefault(layer, _Joining())


def _over_ranks(own_moments: Callable[..., Any]) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    def moments(layer: BatchNormalization, inputs: tf.Tensor, mask: Any) -> Any:
        team = world.team() if is_synchronized(layer) and not modes.is_dry_run() else None
        if team is None or not (team := _joining(layer).team or team).is_distributed:
            return own_moments(layer, inputs, mask)
        if not collective_name(layer):
            # If this rank alone has loaded the layer again, the others still use its old name.
            inherited = _LATEST_NAMES.get(layer.name) if _joining(layer).is_loaded else None
            name_collective(layer, inherited or team.new_prefix("sum"))
        summing = team.differentiable_sum(collective_name(layer))
        return _joined_moments(summing, inputs, mask, layer._reduction_axes)  # noqa: SLF001

    return moments


def _joined_moments(
    summing: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor, mask: Any, axes: Sequence[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    weights = tf.ones_like(inputs)
    if mask is not None:
        weights *= tf.cast(mask, inputs.dtype)[..., None]
        inputs = tf.where(weights > 0, inputs, tf.zeros_like(inputs))
    # Reduce twice: the mean of squares minus the squared mean would lose digits.
    sums = [tf.reduce_sum(t, axes, keepdims=True) for t in (inputs, weights)]
    total, count = tf.unstack(summing(tf.stack(sums)))
    mean = tf.math.divide_no_nan(total, count)
    squares = weights * tf.math.squared_difference(inputs, tf.stop_gradient(mean))
    variance = summing(tf.reduce_sum(squares, axes, keepdims=True))
    return tf.squeeze(mean, axes), tf.squeeze(tf.math.divide_no_nan(variance, count), axes)


def owners_of(variables: Sequence[Any]) -> list[BatchNormalization]:
    """In the order of those variables."""
    owners = {id(weight.value): layer for layer in list(_LAYERS) for weight in layer.weights}
    found = (owners.get(id(floats.backend_value(variable))) for variable in variables)
    return list(dict.fromkeys(filter(None, found)))
