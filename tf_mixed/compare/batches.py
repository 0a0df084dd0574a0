"""Turns the data that users pass into a few checked batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import settings
from tf_mixed.compat import keras_layers, keras_models
from tf_mixed.errors import UserError


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def size(self) -> int:
        return next((array.shape[0] for array in _arrays_in(self)), 0)


def first_batches(model: keras.Model, x: Any, y: Any, batch_size: int, steps: int) -> list[Batch]:
    batch_size, steps = settings.count("batch_size", batch_size), settings.count("steps", steps)
    if is_stream(x):
        if y is not None:
            raise UserError("A dataset holds its own targets. Leave out `y`.")
        batches = [Batch(*keras.utils.unpack_x_y_sample_weight(b)) for b in _first(x, steps)]
    else:
        batches = _sliced(Batch(*as_arrays((x, y))), batch_size, steps)
    if not batches:
        raise UserError("The data is empty. Pass at least one example.")
    return [checked(model, batch) for batch in batches]


def is_stream(data: Any) -> bool:
    """Whether it yields batches, as a dataset, a generator or PyTorch's `DataLoader` does."""
    kinds = tf.data.Dataset | keras.utils.PyDataset | tf.distribute.DistributedDataset | Iterator
    return isinstance(data, kinds) or hasattr(data, "batch_sampler")


def _first(stream: Any, count: int) -> Iterator[Any]:
    if isinstance(stream, keras.utils.PyDataset):
        return (stream[i] for i in range(min(count, stream.num_batches or count)))
    return map(_of_first_replica, itertools.islice(stream, count))


def _of_first_replica(data: Any) -> Any:
    """A dataset carries a None as an `Optional`."""

    def local(item: Any) -> Any:
        item = item.values[0] if isinstance(item, tf.distribute.DistributedValues) else item
        if isinstance(item, tf.experimental.Optional):
            return item.get_value() if item.has_value() else None
        return item

    return keras.tree.map_structure(local, data)


def of_step(data: Any) -> Batch:
    """What `fit` gives to a train function."""
    return Batch(*keras.utils.unpack_x_y_sample_weight(_of_first_replica(data)))


def whole(data: Any) -> Batch:
    """The data of a step as it is, in `x`. A custom step may take any structure."""
    return Batch(keras.tree.map_structure(as_tensor_if_array, as_arrays(_of_first_replica(data))))


def as_arrays(data: Any) -> Any:
    """With NumPy's arrays in place of others, such as pandas's. Nothing is read from a disk yet."""
    if isinstance(data, list) and data and all(isinstance(item, str) for item in data):
        return np.array(data, object)
    if type(data) in (tuple, list):
        return type(data)(map(as_arrays, data))
    if type(data) is dict:
        return {key: as_arrays(value) for key, value in data.items()}
    is_foreign = lambda item: hasattr(item, "to_numpy") or hasattr(item, "detach")  # noqa: E731
    return keras.tree.map_structure(lambda a: np.asarray(a) if is_foreign(a) else a, data)


def checked(model: keras.Layer, batch: Batch) -> Batch:
    """As tensors, and through the model's preprocessor, if that fits the model's inputs."""
    batch = Batch(*keras.tree.map_structure(_tensor, tuple(batch)))
    if keras_layers.preprocessor_of(model) is not None and not _is_preprocessed(model, batch.x):
        parts = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(*batch))
        batch = Batch(*keras.tree.map_structure(_tensor, parts))
    _check_shapes(model, batch.x)
    return batch


def _is_preprocessed(model: keras.Layer, x: Any) -> bool:
    """Whether it has just the keys that the model takes, such as ids and a mask."""
    inputs = keras_models.input_structure(model)
    return isinstance(x, dict) and isinstance(inputs, dict) and x.keys() == inputs.keys()


def _arrays_in(batch: Batch) -> list[Any]:
    return [item for item in keras.tree.flatten(tuple(batch)) if len(_shape_of(item))]


def _shape_of(item: Any) -> Any:
    return item.shape if hasattr(item, "shape") else ()


def has_rows(batch: Batch) -> bool:
    """Whether all its arrays have one row for each example, as far as their lengths tell."""
    arrays = _arrays_in(batch)
    is_sparse = any(isinstance(a, tf.SparseTensor) or hasattr(a, "tocoo") for a in arrays)
    return len({array.shape[0] for array in arrays}) == 1 and not is_sparse


def has_square(batch: Batch) -> bool:
    """Whether one of several inputs may be a graph's adjacency matrix."""
    inputs = _arrays_in(Batch(batch.x))
    return len(inputs) > 1 and any(tuple(a.shape) == (batch.size,) * 2 for a in inputs)


def fixed_size(model: keras.Layer) -> int | None:
    """The number of examples that the model insists on, as a stateful recurrent one does."""
    return next((tensor.shape[0] for tensor in keras_models.symbolic_inputs(model)), None)


def has_free_rows(model: keras.Layer, batch: Batch) -> bool:
    """Whether a choice of its rows may be a batch too."""
    return bool(batch.size) and has_rows(batch) and not fixed_size(model)


def rows_of(batch: Batch, rows: np.ndarray) -> Batch:
    def part(item: Any) -> Any:
        if not len(_shape_of(item)):
            return item
        return tf.gather(item, rows) if tf.is_tensor(item) else item[rows]

    return Batch(*keras.tree.map_structure(part, tuple(batch)))


def shortened(batch: Batch, most: int) -> Batch:
    """With at `most` so many tokens in a row. They are those with the least padding and masking."""
    arrays = [a for a in _arrays_in(batch) if isinstance(a, tf.Tensor) and a.shape.rank == 2]
    starts = {}
    for length in {a.shape[1] for a in arrays if a.dtype.is_integer and a.shape[1] > most}:
        used = np.sum([np.count_nonzero(a, 0) for a in arrays if a.shape[1] == length], 0)
        starts[length] = int(np.convolve(used, np.ones(most, int), "valid").argmax())

    def part(item: Any) -> Any:
        if (start := starts.get(_shape_of(item)[1] if len(_shape_of(item)) > 1 else 0)) is None:
            return item
        cuts = (
            slice(start, start + most) if n == item.shape[1] else slice(None)
            for n in item.shape[1:]
        )
        return item[:, *cuts]

    return Batch(*keras.tree.map_structure(part, tuple(batch))) if starts else batch


def filled(batch: Batch) -> Batch:
    """With its column's mean in place of each value that is not finite."""

    def fill(item: Any) -> Any:
        if not (isinstance(item, tf.Tensor) and item.dtype.is_floating and item.shape.rank):
            return item
        is_finite = tf.math.is_finite(item)
        total = tf.reduce_sum(tf.where(is_finite, item, tf.zeros_like(item)), 0)
        count = tf.reduce_sum(tf.cast(is_finite, item.dtype), 0)
        return tf.where(is_finite, item, tf.math.divide_no_nan(total, count))

    return Batch(*keras.tree.map_structure(fill, tuple(batch)))


def as_tensor_if_array(item: Any) -> Any:
    return _tensor(item) if isinstance(item, np.ndarray) else item


def _sliced(data: Batch, batch_size: int, steps: int) -> list[Batch]:
    arrays = [item for item in keras.tree.flatten(data) if item is not None]
    if not all(np.ndim(array) for array in arrays):
        raise UserError("The data must be arrays with one row per example, or a `tf.data.Dataset`.")
    if len(lengths := {len(array) for array in arrays}) != 1:
        raise UserError(
            f"The arrays hold different numbers of examples: {sorted(lengths)}. Pass as many "
            "targets as inputs."
        )

    def rows(start: int) -> Batch:
        part = slice(start, start + batch_size)
        return keras.tree.map_structure(lambda a: None if a is None else a[part], data)

    return [rows(start) for start in itertools.islice(range(0, lengths.pop(), batch_size), steps)]


def _tensor(array: Any) -> Any:
    if array is None:
        return None
    if hasattr(array, "tocoo"):  # SciPy's sparse matrices
        entries = array.tocoo()
        places = np.stack([entries.row, entries.col], 1).astype("int64")
        array = tf.sparse.reorder(tf.SparseTensor(places, entries.data, entries.shape))
    tensor = array if tf.is_tensor(array) else tf.convert_to_tensor(np.asarray(array))
    # Float64 becomes float32, as in `fit`.
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.float64 else tensor


def _check_shapes(model: keras.Model, x: Any) -> None:
    expected, given = keras_models.symbolic_inputs(model), keras.tree.flatten(x)
    if not expected or isinstance(x, dict):
        return
    if len(expected) != len(given):
        raise UserError(f"The model takes {len(expected)} inputs, and the data has {len(given)}.")
    for symbolic, tensor in zip(expected, given, strict=True):
        wanted = tf.TensorShape([None, *symbolic.shape[1:]])
        # Keras adds or drops a last axis of length 1.
        fits = [
            tensor.shape,
            [*tensor.shape, 1],
            tensor.shape[:-1] if tensor.shape[-1:] == [1] else tensor.shape,
        ]
        if not any(wanted.is_compatible_with(shape) for shape in fits):
            raise UserError(
                f"The model takes examples of shape {tuple(symbolic.shape[1:])}, and the data's "
                f"have shape {tuple(tensor.shape[1:])}. The first axis must count the examples."
            )
