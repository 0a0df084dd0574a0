"""Trains a U-Net to label every pixel, on scenes of Fashion-MNIST items or on your own masks."""

from __future__ import annotations

from collections.abc import Sequence

import keras

from course import fitting, ranks, script
from course.vision import masks, unet


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("segmentation", __doc__, epochs=4, batch_size=16)
    script.add_data(parser, "IMAGES", "MASKS", default="scenes of Fashion-MNIST items")
    script.add_image_size(parser, 256)
    parser.add_argument(
        "--value-255", choices=["ignored", "class"], help="what 255 means in masks of many classes"
    )
    options = parser.parse_args(arguments)
    team, size = ranks.join(), options.image_size
    if data := script.read_data(options, masks.pairs):
        train, validation, classes = masks.read(*data, size, team, options.value_255)
        task = unet.task(train, validation, (size, size, 3), classes)
    else:
        task = unet.on_scenes()
    fitting.fit(task, options, team, keras.optimizers.Adam, fitting.adam_rate(1e-2, at_batch=16))


if __name__ == "__main__":
    script.run(main)
