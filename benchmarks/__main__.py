"""Runs the benchmarks, or those named, and prints their tables."""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

from benchmarks.counts import export, replay
from benchmarks.quality import accuracy, checks, retakes, training
from benchmarks.speed import first_steps, host, network, ranks, startup, steps, update


def bytes_moved() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models, methods = ["convnet", "transformer"], ["stock", "dynamic", "per-layer"]
        export.main([folder, "--models", *models, "--methods", *methods])
        replay.main(
            [*(str(Path(folder, name)) for name in models), "--rounds", "3", "--calls", "2"]
        )


PARTS = {
    "accuracy": accuracy.accuracy,
    "training": training.training,
    "retakes": retakes.retakes,
    "alarms": checks.alarms,
    "check-cost": checks.cost,
    "check-memory": checks.memory,
    "check": update.check,
    "update": update.update,
    "steps": steps.whole_steps,
    "bytes": bytes_moved,
    "callbacks": steps.callbacks,
    "first-step": startup.first_step,
    "first-autocast-step": first_steps.small_models,
    "depth": first_steps.deep_models,
    "host": host.steps,
    "serving": host.serving,
    "custom-steps": startup.custom_steps,
    "tracing": startup.tracing,
    "diagnose": startup.diagnosis,
    "ranks": ranks.ranks,
    "network": network.network,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    tf.get_logger().setLevel("ERROR")
    for part in parts:
        PARTS[part]()
