"""Trains a ResNet on Fashion-MNIST, or on your own images in folders or TFRecords.

The lines that use tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

import tf_mixed
from course import ranks, scores, script
from course.batches import Examples, image_shape
from course.errors import UserError
from course.run import Run
from course.vision import fashion, image_folders, records, resnet

WRAPPERS: dict[str, Callable] = {  # ours: what each --precision puts around the optimizer
    "per-layer": tf_mixed.AdaptiveLossScaleOptimizer,
    "dynamic": tf_mixed.DynamicLossScaleOptimizer,
    "float32": lambda inner: tf_mixed.FixedLossScaleOptimizer(inner, 1),  # only skips bad steps
}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = script.parser("classification", __doc__, epochs=2, batch_size=64)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="(default: Fashion-MNIST)")
    parser.add_argument(
        "--model", choices=resnet.MODELS, help="(default: resnet50 with --data, or else resnet8)"
    )
    script.add_image_size(parser, 224)
    options = parser.parse_args(arguments)
    options.model = options.model or ("resnet50" if options.data else "resnet8")
    return options


def load(options: argparse.Namespace, team: ranks.Team) -> tuple[Examples, Examples, list[str]]:
    if options.data is None:
        # Keras's ResNet-50 takes no image under 32 pixels.
        return *fashion.examples(margin=2 if options.model == "resnet50" else 0), fashion.CLASSES
    if records.find(options.data):
        return records.read(options.data, options.image_size, team)
    return image_folders.read(options.data, options.image_size)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if ranks.launched() > 1:
        import tf_mixed.horovod as hvd

        hvd.init()  # ours
        hvd.pin_gpu()  # ours
    team = ranks.team()
    train, validation, classes = load(options, team)
    shape = image_shape(train)
    settings = {"model": options.model, "image shape": list(shape), "classes": classes}
    if isinstance(train, records.Records):  # other ranks would read them in another order
        settings["ranks"] = team.size
    run = Run(options, team, settings, train, (validation, scores.accuracy))

    keras.utils.set_random_seed(options.seed)
    policy = "float32" if options.precision == "float32" else "mixed_float16"
    keras.mixed_precision.set_global_policy(policy)
    model = resnet.MODELS[options.model](shape, len(classes))
    # Keras multiplies `weight_decay` by the rate, but adds it after the momentum. At a momentum of
    # 0.9, this value therefore acts like the usual L2 penalty of 1e-4.
    rate = run.schedule(0.1 * run.global_batch / 256)
    sgd = keras.optimizers.SGD(rate, momentum=0.9, nesterov=True, weight_decay=1e-3)
    sgd.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    optimizer = WRAPPERS[options.precision](sgd)  # ours
    guard = tf_mixed.OverflowGuard()  # ours
    callbacks = [guard, run]
    if team.size > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)

    run.resume(model)
    if steps := run.steps_left:
        data = run.batches()
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
    if guard.stopped:
        raise UserError(guard.message)
    run.finish()


if __name__ == "__main__":
    script.run(main)
