"""Trains a single-shot detector, on scenes of Fashion-MNIST items or on boxes in COCO's format."""

from __future__ import annotations

from collections.abc import Sequence

import keras

from course import fitting, ranks, script
from course.vision import coco, detector


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script.parser("detection", __doc__, epochs=4, batch_size=16)
    script.add_data(parser, "IMAGES", "JSON", default="scenes of Fashion-MNIST items")
    script.add_image_size(parser, 256)
    options = parser.parse_args(arguments)
    team, size = ranks.join(), options.image_size
    if data := script.read_data(options, coco.pictures):
        train, validation, classes = coco.read(*data, size)
        task = detector.task(train, validation, (size, size, 3), classes)
    else:
        task = detector.on_scenes()
    fitting.fit(task, options, team, keras.optimizers.Adam, fitting.adam_rate(5e-3, at_batch=16))


if __name__ == "__main__":
    script.run(main)
