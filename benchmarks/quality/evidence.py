"""Compares six ways of scaling gradients on four tasks, and prints a Markdown table for each."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

sys.path.append(str(Path(__file__).resolve().parents[2] / "tutorials"))

import tf_mixed
from benchmarks.common import timing
from benchmarks.quality import trial
from benchmarks.zoo import tasks
from course import checkpoints, scores, script
from course.batches import Arrays
from course.ranks import Team
from course.script import count
from course.vision import boxes, detector, fashion, resnet, scenes, unet
from tf_mixed.cli.demo.images import Images

_HALF = "mixed_float16"
METHODS = (
    trial.Method("float32", "float32"),
    trial.Method("no scaling", _HALF),
    trial.Method("fixed", _HALF, functools.partial(tf_mixed.FixedLossScaleOptimizer, scale=128)),
    trial.Method("stock dynamic", _HALF, keras.optimizers.LossScaleOptimizer),
    trial.Method(
        "paper's rule",
        _HALF,
        functools.partial(
            tf_mixed.AdaptiveLossScaleOptimizer, rule="approx_range", initial_scale=1
        ),
    ),
    trial.Method("default", _HALF, tf_mixed.AdaptiveLossScaleOptimizer),
)


def of_tutorial(
    build: Callable[..., keras.Model],
    loss: Any,
    data: Sequence[Arrays],
    score: scores.Score,
    batch_size: int,
    steps: int,
) -> tasks.Task:
    def validate(model: keras.Model) -> dict[str, float]:
        return score(scores.predictions(model, data[1], 250, Team()), Team())

    x, y, rate = data[0].x, data[0].y, keras.optimizers.schedules.CosineDecay(5e-3, steps)
    return tasks.Task("", lambda: build(x.shape[1:]), loss, x, y, validate, batch_size, rate)


def classification(steps: int) -> tasks.Task:
    build = functools.partial(resnet.resnet8, classes=len(fashion.CLASSES))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return of_tutorial(build, loss, fashion.examples(), scores.accuracy, 32, steps)


def segmentation(steps: int) -> tasks.Task:
    classes = 1 + len(fashion.CLASSES)
    build, score = (
        functools.partial(unet.build, classes=classes),
        functools.partial(unet.scores, classes),
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=unet.IGNORED)
    data = [Arrays(part.images, part.masks) for part in scenes.default()]
    return of_tutorial(build, loss, data, score, 8, steps)


def detection(steps: int) -> tasks.Task:
    def score(batches: scores.Predictions, team: Team) -> dict[str, float]:
        return {"mAP": detector.scores(anchors, batches, team)["mAP"]}

    anchors = boxes.anchors(detector.grids(scenes.SIZE))
    build = functools.partial(detector.build, classes=len(fashion.CLASSES))
    data = [Arrays(part.images, part.objects) for part in scenes.default()]
    return of_tutorial(build, detector.loss_for(anchors), data, score, 16, steps)


def two_heads(steps: int) -> tasks.Task:
    """The demo's task. Both heads are scored, since either can fail while the other trains."""
    images = Images("Fashion-MNIST", *fashion.load())
    task, ink = tasks.two_heads(images), tasks.ink(images.x_test)

    def score(model: keras.Model) -> dict[str, float]:
        predicted = model.predict(images.x_test, 500, verbose=0)[1]
        error = np.linalg.norm(predicted - ink) / np.linalg.norm(ink)
        return {"accuracy": task.score(model), "regression error": float(error)}

    return dataclasses.replace(task, score=score)


TASKS: dict[str, Callable[[int], tasks.Task]] = {
    "classification": classification,
    "segmentation": segmentation,
    "detection": detection,
    "two-head": two_heads,
}


def results(name: str, method: trial.Method, options: argparse.Namespace) -> list[trial.Result]:
    """Trains with each seed that has no result in the output folder yet."""
    stem = f"{name}-{''.join(filter(str.isalnum, method.name))}-{options.steps}-steps"
    paths = [options.output / f"{stem}-seed-{seed}.json" for seed in range(options.seeds)]
    if missing := [seed for seed, path in enumerate(paths) if not path.exists()]:
        print(f"Training {name}: {method.name} ...", flush=True)
        runs = trial.runs(TASKS[name](options.steps), method, options.steps, missing)
        for seed, result in zip(missing, runs, strict=True):
            with checkpoints.replacing(paths[seed]) as path:
                path.write_text(json.dumps(result._asdict()), encoding="utf-8")
    return [trial.Result(**json.loads(path.read_bytes())) for path in paths]


def show(by_method: dict[str, list[trial.Result]]) -> None:
    metrics = list(by_method["float32"][0].score)
    rows = [
        [
            name,
            *(spread([100 * r.score[metric] for r in runs], ".1f") for metric in metrics),
            spread([r.skipped for r in runs], ".0f"),
            spread([100 * r.flushed for r in runs], ".2f"),
            spread([100 * r.error for r in runs], ".1f"),
        ]
        for name, runs in by_method.items()
    ]
    quality = [f"{metric[0].upper()}{metric[1:]}, %".replace("MAP", "mAP") for metric in metrics]
    timing.table(["Method", *quality, "Skipped", "Flushed, %", "Gradient error, %"], rows)


def spread(values: Sequence[float], style: str) -> str:
    """The mean, with the lowest and the highest value."""
    if failed := np.count_nonzero(~np.isfinite(values)):
        return f"not finite in {failed} of {len(values)}"
    mean, low, high = (format(f(values), style) for f in (np.mean, np.min, np.max))
    return mean if low == high else f"{mean} ({low} to {high})"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("evidence.py", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=count, default=600, help="per run (default: %(default)s)")
    parser.add_argument("--seeds", type=count, default=3, help="(default: %(default)s)")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/evidence"),
        metavar="FOLDER",
        help="keeps each run's result, which is then not repeated (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    tf.get_logger().setLevel("ERROR")  # it takes several models in a row for retracing
    for name in options.tasks:
        by_method = {method.name: results(name, method, options) for method in METHODS}
        print(f"\n## {name.capitalize()}\n")
        show(by_method)


if __name__ == "__main__":
    script.run(main)
