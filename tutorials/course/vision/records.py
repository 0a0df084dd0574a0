"""Writes and reads TFRecords in ImageNet's usual form: an encoded image and a class number."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from course import folders, labels
from course.batches import Order
from course.ranks import Team
from course.vision import crops
from tf_mixed.errors import UserError

IMAGE, LABEL = "image/encoded", "image/class/label"
_FEATURES = {
    IMAGE: tf.io.FixedLenFeature((), tf.string),
    LABEL: tf.io.FixedLenFeature((), tf.int64),
}
_SHUFFLED_AT_ONCE = 8192


def write(path: Path, examples: Iterable[tuple[bytes, int]]) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for encoded, label in examples:
            example = tf.train.Example()
            example.features.feature[IMAGE].bytes_list.value.append(encoded)
            example.features.feature[LABEL].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    example = tf.io.parse_single_example(record, _FEATURES)
    return tf.io.decode_image(example[IMAGE], 3, expand_animations=False), example[LABEL]


def find(root: Path) -> tuple[list[Path], list[Path]]:
    """The training and the validation files, in `root` or in a folder for each split."""
    places = {root, *filter(None, folders.splits(root))}
    paths = sorted(path for place in places for path in place.iterdir() if _is_records(path))
    parts: dict[str, list[Path]] = {"train": [], "val": []}
    for path in paths:
        for prefix, found in parts.items():
            if path.relative_to(root).parts[0].lower().startswith(prefix):
                found.append(path)
    return parts["train"], parts["val"]


def _is_records(path: Path) -> bool:
    is_named_so = path.suffix in (".tfrecord", ".tfrecords", ".tfrec") or (
        "-of-" in path.name and path.name[-1].isdigit()
    )
    return is_named_so and not path.name.startswith(".") and path.is_file()


def read(root: Path, size: int, team: Team) -> tuple[Records, Records, list[str]]:
    train, validation = find(root)
    team.say(f"Counting the records in {len(train) + len(validation)} files ...")
    counts = []
    for name, paths in (("train", train), ("validation", validation)):
        mine = [(path, _count_labels(path)) for path in paths[team.rank :: team.size]]
        counts.append({path: found for path, found in sorted(team.gather(mine)) if found})
        if not counts[-1]:
            raise UserError(f"{root} has no {name} records. Add files such as {name}-0.tfrecord.")
    numbers, others = (sorted(set().union(*part.values())) for part in counts)
    classes = [str(number) for number in numbers]
    labels.check_classes(classes, {str(number) for number in others})
    first, second = (
        Records({path: found.total() for path, found in part.items()}, numbers, size)
        for part in counts
    )
    return first, second, classes


def _count_labels(path: Path) -> collections.Counter[int]:
    batches = tf.data.TFRecordDataset(str(path)).batch(256)
    try:
        parsed = (tf.io.parse_example(batch, _FEATURES) for batch in batches)
        return collections.Counter(n for batch in parsed for n in batch[LABEL].numpy().tolist())
    except tf.errors.DataLossError:
        raise UserError(
            f"{path} is truncated, compressed or no TFRecord file. Copy it again, or unpack it."
        ) from None
    except tf.errors.InvalidArgumentError:
        raise UserError(
            f"Each record in {path} needs the bytes `{IMAGE}` and one integer `{LABEL}`. Write "
            "the file again with those names."
        ) from None


class Records:
    """Streams files, as a parallel file system prefers. Labels become places in `numbers`."""

    def __init__(self, counts: dict[Path, int], numbers: list[int], image_size: int) -> None:
        self.size = sum(counts.values())
        self._counts, self._numbers, self._image_size = counts, numbers, image_size

    def _example(self, record: tf.Tensor, seed: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        image, number = parse(record)
        label = tf.searchsorted(tf.constant(self._numbers, tf.int64), number[None])[0]
        return crops.crop(image, self._image_size, seed), label

    def _share(self, rank: int, ranks: int) -> tuple[tf.Tensor, ...]:
        """The files, starts and stops that make up one of `ranks` equal runs of the records."""
        counts = np.array(list(self._counts.values()))
        offsets = counts.cumsum() - counts
        starts, stops = (
            (self.size * r // ranks - offsets).clip(0, counts) for r in (rank, rank + 1)
        )
        paths, mine = np.array([str(path) for path in self._counts]), starts < stops
        return tuple(tf.constant(column[mine]) for column in (paths, starts, stops))

    def shuffled(self, order: Order) -> tf.data.Dataset:
        per_epoch = self.size // (order.batch_size * order.ranks) * order.batch_size
        first_epoch, done = divmod(order.first_step * order.batch_size, per_epoch)
        share = self._share(order.rank, order.ranks)

        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            seed = number + (order.seed << 32)
            pieces = _mixed(share, [seed, -1 - order.rank])
            records = pieces.interleave(_piece, 16, num_parallel_calls=tf.data.AUTOTUNE)
            chunks = records.batch(_SHUFFLED_AT_ONCE).prefetch(1).enumerate()
            records = chunks.flat_map(lambda index, chunk: _mixed(chunk, [seed, index]))
            numbered = records.take(per_epoch).enumerate(order.rank * per_epoch)
            return numbered.map(lambda index, record: (record, tf.stack([seed, index])))

        records = tf.data.Dataset.counter(first_epoch).flat_map(epoch).skip(done)
        examples = records.map(self._example, tf.data.AUTOTUNE)
        return examples.batch(order.batch_size, drop_remainder=True)

    def once(self, batch_size: int, team: Team) -> tf.data.Dataset:
        pieces = tf.data.Dataset.from_tensor_slices(self._share(team.rank, team.size))
        examples = pieces.flat_map(_piece).map(lambda r: self._example(r, None), tf.data.AUTOTUNE)
        return examples.batch(batch_size)


def _mixed(columns: Any, seed: list[Any]) -> tf.data.Dataset:
    """Rows in an order that the seed alone decides. `Dataset.shuffle` takes no tensor as a seed."""
    rows = tf.range(tf.size(tf.nest.flatten(columns)[0]))
    rows = tf.random.experimental.stateless_shuffle(rows, seed)
    mixed = tf.nest.map_structure(lambda column: tf.gather(column, rows), columns)
    return tf.data.Dataset.from_tensor_slices(mixed)


def _piece(path: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
    return tf.data.TFRecordDataset(path).take(stop).skip(start)
