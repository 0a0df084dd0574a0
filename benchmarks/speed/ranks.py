"""Two Horovod ranks with a core each, against one rank with one core."""

from __future__ import annotations

import os
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

from benchmarks.common import timing
from benchmarks.zoo import workloads
from tf_mixed.cli.horovod_setup import loopback
from tf_mixed.graph import walk

_ROUNDS = 15


def ranks() -> None:
    subprocess.run(
        loopback.command(2, [sys.executable, "-m", "benchmarks.speed.ranks"]), check=True
    )


def _traffic(model: keras.Model, batch: object) -> str:
    """The collectives in a step's graph."""
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(batch).graph
    ops = [op for op in walk.nested_ops(graph.get_operations()) if op.type.startswith("Horovod")]
    tensors = [op.inputs[0] for op in ops]
    sent = sum(t.shape.num_elements() * t.dtype.size for t in tensors if t.shape.is_fully_defined())
    return f"{len(ops)} collectives, {sent / 1e6:.2f} MB in"


def as_in_fit(model: keras.Model, batch: object, is_distributed: bool) -> workloads.Stepper:
    """Steps of one long epoch, with the vote and the checks of the weights."""
    import tf_mixed.horovod as hvd

    model.make_train_function()
    model.stop_training, batches = False, iter(tf.data.Dataset.from_tensors(batch).repeat())
    if is_distributed:
        broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        callbacks = keras.callbacks.CallbackList([broadcast], True, model=model)
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
    return workloads.Stepper(lambda: model.train_function(batches), model.optimizer)


def main() -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["HOROVOD_RANK"])]})
    import tf_mixed.horovod as hvd

    hvd.init()

    def contender(xla: bool, distributed: bool = True, **options: object) -> workloads.Stepper:
        model, batch = workloads.compiled(
            lambda: workloads.convnet(False), "per-layer", jit_compile=xla
        )
        if distributed:
            hvd.DistributedOptimizer(model.optimizer, **options)
            traffic.append(_traffic(model, batch))
        return as_in_fit(model, batch, distributed).warm_up()

    traffic: list[str] = []
    alone = contender(True, distributed=False)
    steppers = {
        "two ranks, split XLA": contender(True),
        "two ranks, split XLA, fp16": contender(True, compression=hvd.Compression.fp16),
        "two ranks, plain graph": contender(False),
    }

    without_vote, batch = workloads.compiled(lambda: workloads.convnet(False), "per-layer")
    hvd.DistributedOptimizer(without_vote.optimizer)
    traffic.append(_traffic(without_vote, batch))
    steppers["two ranks, split XLA, no vote"] = workloads.Stepper.of(without_vote, batch).warm_up()

    def one_rank() -> None:
        if hvd.rank() == 0:
            alone()
        hvd.allreduce(0)  # the other rank idles meanwhile

    def side_by_side() -> None:
        alone()
        hvd.allreduce(0)

    # What the machine allows: two cores at work slow each other, and the slower one counts.
    contenders = {**steppers, "two ranks, no gradients sent": side_by_side}
    times = timing.interleaved({"one rank, XLA": one_rank, **contenders}, _ROUNDS)
    for stepper in (alone, *steppers.values()):
        stepper.check()
    if hvd.rank() == 0:
        shares = {
            name: f"{np.median(times['one rank, XLA'] / times[name]):.0%}" for name in contenders
        }
        columns = {
            "of twice one rank": shares,
            "per step": dict(zip(steppers, traffic, strict=True)),
        }
        timing.show("convnet", times, **columns)


if __name__ == "__main__":
    main()
