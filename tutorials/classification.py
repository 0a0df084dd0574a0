"""Trains a ResNet on Fashion-MNIST, or on your own images in folders or TFRecords."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import keras

from course import fitting, ranks, script
from course.task import Task
from course.vision import image_folders, records, resnet


def load(options: argparse.Namespace, team: ranks.Team) -> Task:
    if options.data is None:
        return resnet.on_fashion_mnist(options.model or "resnet8")
    size, has_records = options.image_size, bool(records.find(options.data))
    train, validation, classes = (
        records.read(options.data, size, team)
        if has_records
        else image_folders.read(options.data, size)
    )
    task = resnet.task(train, validation, (size, size, 3), classes, options.model or "resnet50")
    if has_records:  # another number of ranks would read them in another order
        task.settings["ranks"] = team.size
    return task


def sgd(rate: object) -> keras.Optimizer:
    # Keras multiplies `weight_decay` by the rate, but adds it after the momentum. At a momentum of
    # 0.9, this value therefore acts like the usual L2 penalty of 1e-4.
    optimizer = keras.optimizers.SGD(rate, momentum=0.9, nesterov=True, weight_decay=1e-3)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return optimizer


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("classification", __doc__, epochs=2, batch_size=64)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="(default: Fashion-MNIST)")
    parser.add_argument(
        "--model", choices=resnet.MODELS, help="(default: resnet50 with --data, or else resnet8)"
    )
    script.add_image_size(parser, 224)
    options = parser.parse_args(arguments)
    team = ranks.join()
    fitting.fit(load(options, team), options, team, sgd, lambda batch: 0.1 * batch / 256)


if __name__ == "__main__":
    script.run(main)
