"""Trains a U-Net to label every pixel, on scenes of Fashion-MNIST items or on your own masks.

The lines that use tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

import tf_mixed
from course import ranks, script
from course.batches import Arrays, Examples, image_shape
from course.errors import UserError
from course.run import Run
from course.vision import fashion, masks, scenes, unet

WRAPPERS: dict[str, Callable] = {  # ours: what each --precision puts around the optimizer
    "per-layer": tf_mixed.AdaptiveLossScaleOptimizer,
    "dynamic": tf_mixed.DynamicLossScaleOptimizer,
    "float32": lambda inner: tf_mixed.FixedLossScaleOptimizer(inner, 1),  # only skips bad steps
}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = script.parser("segmentation", __doc__, epochs=4, batch_size=16)
    script.add_data(parser, "IMAGES", "MASKS", default="scenes of Fashion-MNIST items")
    script.add_image_size(parser, 256)
    add = parser.add_argument
    add("--value-255", choices=["ignored", "class"], help="what 255 means in masks of many classes")
    add("--diagnose", action="store_true", help="report what float16 does to the model, and exit")
    return parser.parse_args(arguments)


def load(options: argparse.Namespace, team: ranks.Team) -> tuple[Examples, Examples, list[Any]]:
    if data := script.read_data(options, masks.pairs):
        return masks.read(*data, options.image_size, team, options.value_255)
    train, validation = (Arrays(part.images, part.masks) for part in scenes.default())
    return train, validation, ["background", *fashion.CLASSES]


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if ranks.launched() > 1:
        import tf_mixed.horovod as hvd

        hvd.init()  # ours
        hvd.pin_gpu()  # ours
    team = ranks.team()
    train, validation, classes = load(options, team)
    shape, score = image_shape(train), functools.partial(unet.scores, len(classes))
    settings = {"task": "segmentation", "image shape": list(shape), "classes": classes}
    run = Run(options, team, settings, train, (validation, score))

    keras.utils.set_random_seed(options.seed)
    policy = "float32" if options.precision == "float32" else "mixed_float16"
    keras.mixed_precision.set_global_policy(policy)
    model = unet.build(shape, len(classes))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=unet.IGNORED)
    if options.diagnose:
        team.say(str(tf_mixed.diagnose(model, run.batches(), loss=loss, steps=2)))  # ours
        return
    adam = keras.optimizers.Adam(run.schedule(1e-2 * (run.global_batch / 16) ** 0.5))
    optimizer = WRAPPERS[options.precision](adam)  # ours
    guard = tf_mixed.OverflowGuard()  # ours
    callbacks = [guard, run]
    if team.size > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours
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
