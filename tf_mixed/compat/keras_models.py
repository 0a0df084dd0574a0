"""What a model was built and compiled with."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import keras
from tensorflow.python.trackable import data_structures

from tf_mixed.compat import keras_layers


def compiled_with(model: keras.Layer, name: Literal["optimizer", "loss"]) -> Any:
    """Its optimizer or its loss, or None unless it is a compiled model."""
    return getattr(model, name, None)


_SEQUENCES = (list, tuple, data_structures._TupleWrapper)
_MAPPINGS = (dict, data_structures._DictWrapper)
_MOST_ITEMS = 256  # of one container. A longer one holds data, such as a vocabulary.


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """`model.optimizer` and any others that the model holds, as a GAN does."""
    held = [compiled_with(model, "optimizer"), *vars(model).values()]
    found = (optimizer for value in held for optimizer in _optimizers_in(value, depth=2))
    return list({id(optimizer): optimizer for optimizer in found}.values())


def optimizers_in_step(model: keras.Model) -> list[keras.Optimizer]:
    """Also those of the models inside, which a step of the user's may call."""
    layers = keras_layers.all_layers(model) if has_own_step(model, "train_step") else [model]
    found = (own for x in layers if isinstance(x, keras.Model) for own in optimizers_of(x))
    return list({id(optimizer): optimizer for optimizer in found}.values())


def _optimizers_in(value: Any, depth: int) -> Iterator[keras.Optimizer]:
    # `isinstance` would ask the value for its class, and so wake a lazy proxy or raise.
    if issubclass(kind := type(value), keras.Optimizer):
        yield value
    elif depth and issubclass(kind, (*_SEQUENCES, *_MAPPINGS)):
        items = value.values() if issubclass(kind, _MAPPINGS) else value
        for item in list(itertools.islice(items, _MOST_ITEMS)):
            yield from _optimizers_in(item, depth - 1)


def symbolic_inputs(model: keras.Layer) -> list[keras.KerasTensor]:
    """The flat inputs of a functional or a built sequential model. Any other has none."""
    return list(getattr(model, "inputs", None) or ())


def input_structure(model: keras.Model) -> Any:
    """Those inputs as the model was given them, or None."""
    return getattr(model, "input", None)


def output_names(model: keras.Model) -> list[str]:
    """Those of a functional model. Any other has none."""
    return list(getattr(model, "output_names", None) or ())


def build_symbolically(model: keras.Model, batch: Any) -> None:
    """Creates the weights, metrics and optimizer state of a compiled model, and runs nothing."""
    model._symbolic_build(data_batch=batch)


def loss_in_evaluation(model: keras.Model, outputs: Any, x: Any, y: Any, weights: Any) -> Any:
    """As `test_step` computes it. A `compute_loss` of the user's may lack `training`."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=False)


def replace_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Changes a compiled model's optimizer, also in what `model.save` will write."""
    model.optimizer = model._compile_config.config["optimizer"] = optimizer
    model.train_function = None


def has_own_step(model: keras.Model, name: str) -> bool:
    """Whether its `train_step`, `test_step` or `predict_step` is another than Keras's."""
    return getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)


def restored_epoch(model: keras.Model) -> int | None:
    """Where `BackupAndRestore` has `fit` begin."""
    epoch: int | None = model._initial_epoch
    return epoch


def set_restored_epoch(model: keras.Model, epoch: int) -> None:
    model._initial_epoch = epoch
