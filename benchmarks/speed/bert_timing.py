"""Times BERT's classifier as one process, under MirroredStrategy and under Horovod."""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

sys.path.append(str(Path(__file__).resolve().parents[2] / "tutorials"))

import bert_classification
from benchmarks.common import timing
from course import ranks, script
from course.batches import Order
from course.errors import UserError
from course.script import count
from tf_mixed.cli.horovod_setup import loopback

WAYS = ("one process", "MirroredStrategy", "Horovod")
PRECISIONS = {"float32": ("float32", "float32"), "float16": ("mixed_float16", "per-layer")}
_UNTIMED_STEPS = 2


def mirrored(replicas: int) -> tf.distribute.Strategy:
    """Over the GPUs, or without any over logical devices that share the CPU."""
    if not tf.config.list_physical_devices("GPU"):
        parts = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy(devices[:replicas])


def measure(options: argparse.Namespace, way: str, result: Path) -> None:
    """Runs in a process of its own. The chief writes each precision's seconds per step."""
    if way == "Horovod" and options.replicas > 1:
        import tf_mixed.horovod as hvd

        hvd.init()
        hvd.pin_gpu()
    team, is_mirrored = ranks.team(), way == "MirroredStrategy"
    strategy = mirrored(options.replicas) if is_mirrored else tf.distribute.get_strategy()
    preset, train, _, classes = bert_classification.load(options, team)
    order = Order(options.global_batch // team.size, rank=team.rank, ranks=team.size)
    steps, seconds = _UNTIMED_STEPS + options.steps, {}
    for name, (policy, wrapper) in PRECISIONS.items():
        keras.mixed_precision.set_global_policy(policy)
        callbacks = []
        with strategy.scope():
            model = preset.classifier(len(classes))
            optimizer = bert_classification.WRAPPERS[wrapper](bert_classification.adamw(1e-5))
            if team.size > 1:
                optimizer = hvd.DistributedOptimizer(optimizer)
                callbacks.append(hvd.callbacks.BroadcastGlobalVariablesCallback(0))
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(optimizer, loss, jit_compile=not is_mirrored)
        times: list[tuple[int, float]] = []

        def tick(_: int, logs: Any, times: list[Any] = times, optimizer: Any = optimizer) -> None:
            skipped = int(optimizer.skipped_steps.numpy())  # waits for the device
            times.append((skipped, time.perf_counter()))

        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=tick))
        data = train.shuffled(order)
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
        skipped, elapsed = np.diff(times, axis=0)[-options.steps :].T
        if skipped.any():  # the first steps may be, and are not timed
            raise UserError(f"{way} skipped steps in {name}, so its times would be too short.")
        seconds[name] = elapsed.tolist()
    team.on_chief(lambda: result.write_text(json.dumps(seconds), encoding="utf-8"))


def compare(options: argparse.Namespace, arguments: Sequence[str]) -> None:
    gpus = len(tf.config.list_physical_devices("GPU"))
    if options.global_batch % options.replicas or 0 < gpus < options.replicas:
        raise UserError("--replicas must divide --global-batch, and not exceed the GPUs.")
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "seconds.json")
        for way in WAYS:
            print(f"Timing {way} ...", flush=True)
            program = [
                sys.executable,
                "-m",
                "benchmarks.speed.bert_timing",
                *arguments,
                "--worker",
                way,
                str(result),
            ]
            command = loopback.command(options.replicas, program) if way == "Horovod" else program
            if subprocess.run(command).returncode != 0:
                raise UserError(f"The run as {way} failed. Its message is above.")
            seconds[way] = json.loads(result.read_bytes())
    baseline, rows = np.median(seconds["one process"]["float32"]), []
    for way, name in itertools.product(WAYS, PRECISIONS):
        low, median, high = np.percentile(seconds[way][name], [25, 50, 75])
        spread = f"{1e3 * median:.0f} ({1e3 * low:.0f} to {1e3 * high:.0f})"
        xla = "no" if way == "MirroredStrategy" else "yes"
        rows.append([way, name, xla, spread, f"{median / baseline:.2f}"])
    timing.table(["Run as", "Precision", "XLA", "ms a step", "Over the first"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("bert_timing.py", description=__doc__)
    bert_classification.add_flags(parser)
    parser.add_argument("--replicas", type=count, default=2, help="(default: %(default)s)")
    parser.add_argument("--global-batch", type=count, default=8, help="(default: %(default)s)")
    parser.add_argument("--steps", type=count, default=6, help="timed (default: %(default)s)")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.worker:
        measure(options, options.worker[0], Path(options.worker[1]))
    else:
        compare(options, sys.argv[1:] if arguments is None else arguments)


if __name__ == "__main__":
    script.run(main)
