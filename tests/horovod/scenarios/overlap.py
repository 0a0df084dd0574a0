"""Scenarios in which buckets of gradients travel during the backward pass."""

import keras
import tensorflow as tf
from keras import layers

import tf_mixed
import tf_mixed.horovod as hvd
from tests.helpers import tools
from tests.helpers.horovod.common import (
    assert_identical,
    assert_like_one_process,
    data,
    fit,
    scenario,
    sgd,
    trained,
    without,
)
from tf_mixed.fit import split
from tf_mixed.graph import walk
from tf_mixed.optimizers.per_layer.backward import trace


def programs_before(op):
    found, pending = set(), [op]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return sum(map(trace.must_compile, found))


@scenario
def buckets_leave_one_after_another(folder):
    optimizer = hvd.DistributedOptimizer(tools.Adaptive(sgd()), groups=2)
    model = trained("functional", optimizer, bad_step=1, jit_compile=True)
    assert_like_one_process(model, "functional", sgd(), without(data(), 1))
    step = tf.function(split.split_step(model, model.train_step), autograph=False)
    ops = step.get_concrete_function(data(0)).graph.get_operations()
    sums = [op for op in ops if "Allreduce" in op.type and "observation" not in op.name]
    assert list(map(programs_before, sums)) == [2, 1]  # the first layer's, and the last's


@scenario
def recomputed_blocks_in_buckets(folder):
    def trained_with(recompute):
        keras.utils.set_random_seed(0)
        parts = ([layers.Dense(16), layers.Softmax(), layers.Dense(8)] for _ in range(3))
        model = keras.Sequential(
            [keras.Input((3,)), *map(keras.Sequential, parts), layers.Dense(1)]
        )
        start = tf_mixed.autocast(model, recompute=recompute).get_weights()
        model.compile(hvd.DistributedOptimizer(sgd(), groups=3), "mse", jit_compile=True)
        model.fit(*data(hvd.rank()), 2, shuffle=False, verbose=0)
        assert_identical(model)
        return [new - old for new, old in zip(model.get_weights(), start, strict=True)]

    assert tools.worst_error(trained_with(True), trained_with(False)) < 0.01


@scenario
def a_compressed_bucket_is_packed_before_later_stages(folder):
    def build():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [keras.Input((3,)), *(layers.Dense(3, use_bias=False) for _ in "1234")]
        )

    (x, _), ours, alone = data(0), build(), build()
    optimizer = hvd.DistributedOptimizer(sgd(), compression=hvd.Compression.fp16, groups=4)
    ours.compile(optimizer, "mse", jit_compile=True)
    fit(ours, x, x)
    alone.compile(sgd(), "mse", run_eagerly=True)
    alone.fit(x, x, 4, shuffle=False, verbose=0)
    assert tools.worst_error(ours.get_weights(), alone.get_weights()) < 1e-3

    step = tf.function(split.split_step(ours, ours.train_step), autograph=False)
    ops = step.get_concrete_function((x, x)).graph.get_operations()
    stages = list(filter(trace.must_compile, ops))[:4]
    for kind, counts in (
        ("peaks", [0, 1, 2, 3]),
        ("scatter", [0, 0, 1, 2]),
        ("gather", [0, 0, 0, 1]),
    ):
        inputs = {
            op.inputs[0].op
            for op in ops
            if op.type.startswith("Horovod") and op.name.endswith(kind)
        }
        assert [len(inputs & walk.ancestors([stage], set(ops))) for stage in stages] == counts


@scenario
def a_recurrent_model_with_a_short_last_batch(folder):
    def build():
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(4), layers.Reshape((2, 2)), layers.GRU(2), layers.Dense(1)]
        return keras.Sequential([keras.Input((3,)), *stack])

    x, y = (array[:7] for array in data(0))  # the same on all ranks
    ours, alone = build(), build()
    ours.compile(hvd.DistributedOptimizer(sgd(), groups=3), "mse", jit_compile=True)
    fit(ours, x, y)
    alone.compile(sgd(), "mse", run_eagerly=True)
    alone.fit(x, y, 4, shuffle=False, verbose=0)
    for weight, expected in zip(ours.get_weights(), alone.get_weights(), strict=True):
        tools.assert_close(weight, expected, atol=1e-6)
