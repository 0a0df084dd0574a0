"""Trains a single-shot detector, on scenes of Fashion-MNIST items or on boxes in COCO's format.

The lines that use tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence

import keras

import tf_mixed
from course import ranks, script
from course.batches import Arrays, Examples, image_shape
from course.errors import UserError
from course.run import Run
from course.vision import boxes, coco, detector, fashion, scenes

WRAPPERS: dict[str, Callable] = {  # ours: what each --precision puts around the optimizer
    "per-layer": tf_mixed.AdaptiveLossScaleOptimizer,
    "dynamic": tf_mixed.DynamicLossScaleOptimizer,
    "float32": lambda inner: tf_mixed.FixedLossScaleOptimizer(inner, 1),  # only skips bad steps
}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = script.parser("detection", __doc__, epochs=4, batch_size=16)
    script.add_data(parser, "IMAGES", "JSON", default="scenes of Fashion-MNIST items")
    script.add_image_size(parser, 256)
    return parser.parse_args(arguments)


def load(options: argparse.Namespace) -> tuple[Examples, Examples, list[str]]:
    if data := script.read_data(options, coco.pictures):
        return coco.read(*data, options.image_size)
    train, validation = (Arrays(part.images, part.objects) for part in scenes.default())
    return train, validation, fashion.CLASSES


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if ranks.launched() > 1:
        import tf_mixed.horovod as hvd

        hvd.init()  # ours
        hvd.pin_gpu()  # ours
    team = ranks.team()
    train, validation, classes = load(options)
    shape = image_shape(train)
    anchors = boxes.anchors(detector.grids(shape[0]))
    settings = {"task": "detection", "image shape": list(shape), "classes": classes}
    score = functools.partial(detector.scores, anchors)
    run = Run(options, team, settings, train, (validation, score))

    keras.utils.set_random_seed(options.seed)
    policy = "float32" if options.precision == "float32" else "mixed_float16"
    keras.mixed_precision.set_global_policy(policy)
    model = detector.build(shape, len(classes))
    adam = keras.optimizers.Adam(run.schedule(5e-3 * (run.global_batch / 16) ** 0.5))
    optimizer = WRAPPERS[options.precision](adam)  # ours
    guard = tf_mixed.OverflowGuard()  # ours
    monitor = tf_mixed.LossScaleMonitor()  # ours
    callbacks = [guard, monitor, run]
    if team.size > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours
    model.compile(optimizer, detector.loss_for(anchors), jit_compile=True)

    run.resume(model)
    if steps := run.steps_left:
        data = run.batches()
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
        if team.rank == 0:
            monitor.plot(options.output / "scales.png")  # ours
    if guard.stopped:
        raise UserError(guard.message)
    run.finish()


if __name__ == "__main__":
    script.run(main)
