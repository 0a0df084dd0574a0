"""Opens a saved model, to go on training it on many ranks."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

import h5py
import horovod.tensorflow as raw
import keras

from tf_mixed import files, scopes
from tf_mixed.compat import keras_models, keras_optimizers
from tf_mixed.horovod.callbacks import resuming
from tf_mixed.horovod.group import group_of
from tf_mixed.horovod.optimizer import DistributedOptimizer, join
from tf_mixed.optimizers.base import ScalingOptimizer


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = raw.Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> keras.Model:
    """Loads a `.keras` or `.h5` file and distributes its optimizer, whose state is kept.

    Args:
        custom_optimizers: Classes of optimizers that Keras does not know.
        custom_objects: As for Keras. The name of an optimizer's class may also stand for a function
            that takes the saved settings as keywords, and returns a `DistributedOptimizer`.
        **options: More arguments for `DistributedOptimizer`. A saved model holds none of them.
    """
    if legacy_opts:
        raise ValueError("`legacy_opts` is not supported: Keras 3 has no legacy optimizers.")
    objects = {**{cls.__name__: cls for cls in custom_optimizers or ()}, **(custom_objects or {})}
    made: list[ScalingOptimizer] = []
    objects |= {name: _as_class(f, made) for name, f in objects.items() if _is_factory(f)}
    logging.getLogger("absl").addFilter(_is_not_about_state)
    files.install()
    try:
        with scopes.assigned(files.extras.IS_FOR_RANKS, True):
            resuming.LOADED.add(model := keras.saving.load_model(filepath, objects))
    finally:
        logging.getLogger("absl").removeFilter(_is_not_about_state)
    if (optimizer := keras_models.compiled_with(model, "optimizer")) is None:
        return model
    if str(filepath).endswith((".h5", ".hdf5")):
        optimizer = _with_state_from_hdf5(filepath, model, objects)
    if made and made[-1].inner_optimizer is optimizer:  # it was saved bare
        optimizer = made[-1]
    optimizer = DistributedOptimizer(optimizer, compression=compression, **options)
    has_options = options or compression is not raw.Compression.none
    if made and not has_options and (group := group_of(made[-1])):
        join(optimizer, group)
    keras_models.replace_optimizer(model, optimizer)
    return model


def _is_not_about_state(record: logging.LogRecord) -> bool:
    """Keras says that it drops the state in an `.h5` file, which is then loaded after all."""
    return "freshly initialized optimizer" not in record.getMessage()


def _is_factory(value: Any) -> bool:
    """Whether it takes only `**kwargs`. A loss, a metric or an activation takes positional ones."""
    if not inspect.isfunction(value):
        return False
    return [p.kind for p in inspect.signature(value).parameters.values()] == [
        inspect.Parameter.VAR_KEYWORD
    ]


def _as_class(factory: Callable[..., Any], made: list[ScalingOptimizer]) -> type:
    """Keras 3 calls only classes. This one gives the inner optimizer: the file has the wrapper."""

    class Factory:
        @staticmethod
        def from_config(config: dict[str, Any]) -> Any:
            if isinstance(rate := config.get("learning_rate"), dict):
                config = {**config, "learning_rate": keras.saving.deserialize_keras_object(rate)}
            if isinstance(result := factory(**config), ScalingOptimizer):
                made.append(result)
                return result.inner_optimizer
            return result

    return Factory


def _with_state_from_hdf5(filepath: Any, model: keras.Model, objects: Any) -> keras.Optimizer:
    """Keras 3 builds this format's optimizer for no variables, and so drops its state."""
    with keras.saving.custom_object_scope(objects):
        optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    with h5py.File(filepath, "r") as file:
        group = file.get("optimizer_weights")
        values = [group[name][()] for name in group.attrs["weight_names"]] if group else []
    if len(values) > len(optimizer.variables):
        optimizer.build(model.trainable_variables)
    if [value.shape for value in values] != [tuple(v.shape) for v in optimizer.variables]:
        raise ValueError(
            f"The optimizer's state in {filepath} does not fit Keras 3's "
            f"{type(keras_optimizers.innermost(optimizer)).__name__}, as happens with files from "
            "Keras 2. To keep the weights and start the optimizer afresh, open it with "
            "`keras.saving.load_model(path, compile=False)`, and compile it."
        )
    for variable, value in zip(optimizer.variables, values, strict=True):
        variable.assign(value)
    return optimizer
