"""How much of the traffic's time each way of training hides, on two hosts with a core each.

Each contender gets a link on which its gradients take as long as its backward pass, for which two
thirds of its step on one rank stand. The batch is large, so that the processor time of the exchange
is a small share of that, as it is beside a GPU.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import hosts, timing

_ROUNDS = 9
_DEPTH, _WIDTH, _BATCH = 12, 512, 4096
_ENTRIES = _DEPTH * _WIDTH * (_WIDTH + 1)
_BACKWARD_SHARE = 2 / 3

Call = Callable[[], object]


class Contender(NamedTuple):
    alone: Call
    together: Call
    allreduce: Callable[[int], object]  # of so many float32 numbers, with nothing else going on


def _rank() -> int:
    return int(os.environ["HOROVOD_RANK"])


def _batch() -> np.ndarray:
    return np.random.default_rng(_rank()).standard_normal((_BATCH, _WIDTH), dtype="float32")


def _keras_model() -> Any:
    import keras

    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(_WIDTH, "relu") for _ in range(_DEPTH)]
    return keras.Sequential([keras.Input((_WIDTH,)), *stack])


def _horovod_allreduce() -> Callable[[int], object]:
    import tensorflow as tf

    import tf_mixed.horovod as hvd

    hvd.init()
    return lambda entries: hvd.allreduce(tf.zeros(entries), f"plain_{entries}")


def _ours(is_compressed: bool = False, **options: Any) -> Contender:
    import keras
    import tensorflow as tf

    import tf_mixed
    import tf_mixed.horovod as hvd
    from benchmarks.speed.ranks import as_in_fit

    allreduce, steps = _horovod_allreduce(), []
    for is_distributed in (False, True):
        model = _keras_model()
        optimizer = tf_mixed.AdaptiveLossScaleOptimizer(keras.optimizers.SGD(1e-3))
        if is_distributed:
            compression = hvd.Compression.fp16 if is_compressed else hvd.Compression.none
            hvd.DistributedOptimizer(optimizer, compression=compression, **options)
        model.compile(optimizer, "mse", jit_compile=True)
        steps.append(as_in_fit(model, (tf.constant(_batch()),) * 2, is_distributed).warm_up())
    return Contender(steps[0], steps[1], allreduce)


def _loop(reduce: Callable[[list[Any]], list[Any]]) -> Call:
    """A custom step at its best: all but the collectives under XLA."""
    import tensorflow as tf

    model, x = _keras_model(), tf.constant(_batch())
    variables = [variable.value for variable in model.trainable_variables]

    @tf.function(jit_compile=True)
    def gradients_of(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - x))
        return list(tape.gradient(loss, variables))

    @tf.function(jit_compile=True)
    def update(gradients: list[tf.Tensor]) -> None:
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.assign_sub(1e-3 * gradient)

    step = tf.function(lambda x: update(reduce(gradients_of(x))), autograph=False)
    return lambda: step(x)


def _plain_horovod() -> Contender:
    import horovod.tensorflow as hvd

    allreduce = _horovod_allreduce()
    return Contender(_loop(list), _loop(lambda g: list(map(hvd.allreduce, g))), allreduce)


def _strategy() -> Contender:
    cluster = {"worker": [f"{address}:2222" for address in hosts.ADDRESSES]}
    task = {"type": "worker", "index": _rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def reduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        def in_replica() -> Any:
            placed = list(map(tf.identity, tensors))
            return tf.distribute.get_replica_context().all_reduce("MEAN", placed)

        return list(strategy.run(in_replica))

    allreduce = tf.function(lambda entries: reduce([tf.zeros(entries)]), autograph=False)
    return Contender(_loop(list), _loop(reduce), allreduce)


def _pytorch() -> Contender:
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = hosts.LINK
    torch.set_num_threads(1)
    address = f"tcp://{hosts.ADDRESSES[0]}:2222"
    torch.distributed.init_process_group("gloo", address, rank=_rank(), world_size=2)
    x = torch.from_numpy(_batch())

    def stepper(wrap: Callable[[Any], Any]) -> Call:
        pairs = [(torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.ReLU()) for _ in range(_DEPTH)]
        model = wrap(torch.nn.Sequential(*(layer for pair in pairs for layer in pair)))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)

        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()

        return step

    def in_buckets(model: Any) -> Any:
        # As many buckets as ours. By default, a model this small has two.
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)

    def allreduce(entries: int) -> None:
        torch.distributed.all_reduce(torch.zeros(entries))

    return Contender(stepper(lambda model: model), stepper(in_buckets), allreduce)


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "ours": _ours,
    "ours, `Compression.fp16`": lambda: _ours(is_compressed=True),
    "ours, `groups=1`": lambda: _ours(groups=1),
    "`hvd.allreduce` loop": _plain_horovod,
    "`MultiWorkerMirroredStrategy`": _strategy,
    "PyTorch's DDP": _pytorch,
}


def measure(name: str) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[_rank()]})
    alone, together, allreduce = CONTENDERS[name]()

    def times(**calls: Call) -> timing.Times:
        for call in calls.values():
            call()
        allreduce(1)
        return timing.interleaved(calls, _ROUNDS)

    def one_rank() -> None:
        alone()  # on both hosts, since the two cores slow each other down
        allreduce(1)

    one_rank()
    own = np.median(timing.interleaved({"": one_rank}, 3)[""])
    rate = 4 * _ENTRIES / (wanted := _BACKWARD_SHARE * own)
    for _ in range(2):  # an allreduce does not fill the link
        hosts.limit(rate)
        rate *= timing.interleaved({"": lambda: allreduce(_ENTRIES)}, 1)[""][0] / wanted
    hosts.limit(rate)
    calls = {"one": one_rank, "two": together, "traffic": lambda: allreduce(_ENTRIES)}
    slow = times(**calls)
    if _rank() == 0:
        cells = [
            timing.spread(1e3 * slow["one"], 0),
            timing.spread(1e3 * slow["traffic"], 0),
            timing.spread(slow["two"] / slow["one"]),
            timing.spread(1 - (slow["two"] - slow["one"]) / slow["traffic"]),
        ]
        print(json.dumps([name, *cells]), flush=True)


def network() -> None:
    rows = []
    for name in CONTENDERS:
        command = hosts.command([sys.executable, "-m", "benchmarks.speed.network", name])
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        rows += [json.loads(line) for line in output.splitlines() if line.startswith('["')]
    header = ["two hosts", "one rank, ms", "traffic alone, ms", "over one rank"]
    timing.table([*header, "share of the traffic hidden"], rows)


if __name__ == "__main__":
    measure(sys.argv[1])
