"""Scenarios for process sets, local variables, Adasum, the other collectives, and loading."""

import os
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from pytest import approx

import tf_mixed
import tf_mixed.horovod as hvd
from tests.helpers import tools
from tests.helpers.horovod.common import (
    SHARD,
    assert_identical,
    assert_like_one_process,
    data,
    fit,
    make,
    scenario,
    sgd,
)
from tf_mixed import devices

_SIZE = devices.launched_processes()
EVEN, ODD = STATIC_SETS = [hvd.ProcessSet(range(first, _SIZE, 2)) for first in (0, 1)]


def listed(tensor):
    return np.asarray(tensor).tolist()


@scenario
def more_collectives(folder):
    rank, size = hvd.rank(), hvd.size()
    own, ranks = tf.constant([rank + 1.0]), np.arange(size) + 1.0
    assert hvd.allreduce(tensor=own, op=hvd.Product, device_dense="CPU:0") == ranks.prod()
    assert hvd.allreduce(own, False) == ranks.sum()
    mixed = [keras.Variable(own), tf.cast(own, tf.bfloat16), tf.constant([rank + 1], tf.int64)]
    for tensors in (mixed[:2], mixed):
        sums = hvd.grouped_allreduce(tensors, op=hvd.Sum)
        assert [(s.dtype, float(s[0])) for s in sums] == [(t.dtype, ranks.sum()) for t in tensors]
    assert listed(hvd.grouped_allgather([own, -own])) == [listed(ranks), listed(-ranks)]
    assert listed(hvd.grouped_reducescatter([ranks, -ranks])) == [[rank + 1], [-rank - 1]]
    assert listed(hvd.alltoall(tf.repeat(own, size))) == listed(ranks)
    rows, counts = hvd.alltoall(tf.repeat(own, 2), splits=[2] + [0] * (size - 1))
    assert listed(rows) == listed(np.repeat(ranks, 2) if rank == 0 else [])
    assert listed(counts) == [2 * (rank == 0)] * size
    assert listed(hvd.broadcast_([mixed[0]], 1)) == [[2]] and mixed[0].numpy() == [2]
    facts = tf.function(lambda: [hvd.rank_op(), hvd.size_op(), hvd.process_set_included_op()])
    assert listed(facts()) == [rank, size, 1]


@scenario
def a_rank_that_has_joined_adds_zeros(folder):
    variable, last = keras.Variable(0.0), hvd.size() - 1
    optimizer = hvd.DistributedOptimizer(tools.Dynamic(keras.optimizers.SGD(1.0)), op=hvd.Sum)
    for _ in range(3 if hvd.rank() == last else 1):
        optimizer.apply([optimizer.scale_loss(-1.0)], [variable])
    assert hvd.join() == last
    hvd.broadcast_variables([variable], last)
    assert variable.numpy() == hvd.size() + 2


@scenario
def collectives_in_process_sets(folder):
    rank, added = hvd.rank(), hvd.add_process_set([0, 1, 3])
    for members in (EVEN, ODD, added):
        if not members.included():
            with pytest.raises(ValueError, match=f"Rank {rank} is not in"):
                hvd.allreduce(1.0, process_set=members)
            continue
        assert hvd.allreduce(rank, op=hvd.Sum, process_set=members) == sum(members.ranks)
        assert listed(hvd.allgather(rank, process_set=members)) == members.ranks
        assert hvd.broadcast(rank, members.ranks[-1], process_set=members) == members.ranks[-1]
        mean = hvd.allreduce([1e6 * rank], compression=hvd.Compression.fp16, process_set=members)
        assert listed(mean) == approx([1e6 * np.mean(members.ranks)], rel=2e-3)

    variable = tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape(), process_set=added) as tape:
        loss = variable * rank
    assert tape.gradient(loss, variable).numpy() == approx(4 / 3 if added.included() else rank)
    assert hvd.remove_process_set(added)
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(1.0, process_set=added)


@scenario
def two_process_sets_train_two_models(folder):
    members = ODD if hvd.rank() % 2 else EVEN
    root, within = members.ranks[0], {"process_set": members}
    model = make()
    optimizer = hvd.DistributedOptimizer(tools.Adaptive(sgd()), **within)
    model.compile(optimizer, "mse", jit_compile=True)
    x, y = data(hvd.rank(), bad_step=1)  # on the last rank, which is odd
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(root, **within),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(rank=hvd.rank())),
        hvd.callbacks.MetricAverageCallback(**within),
        hvd.callbacks.LearningRateWarmupCallback(0.1, 1, **within),
    ]
    history = model.fit(x, y, SHARD, 1 + root, 0, callbacks, shuffle=False).history
    assert history["rank"] == [np.mean(members.ranks)] * (1 + root)
    assert (optimizer.iterations.numpy(), optimizer.skipped_steps.numpy()) == [(4, 0), (6, 2)][root]
    hvd.assert_in_sync([*model.weights, *optimizer.variables[-3:]], members)
    with pytest.raises(RuntimeError, match="no longer hold the same weights"):
        hvd.assert_in_sync(model.weights)


@scenario
def a_rank_outside_the_optimizer_s_set_trains_alone(folder):
    model = make(policy="float32")
    model.compile(hvd.DistributedOptimizer(sgd(), process_set=EVEN), "mse", jit_compile=False)
    fit(model, *data(hvd.rank()))
    alone = make(policy="float32", seed=0)
    alone.compile(sgd(), "mse", run_eagerly=True)
    ranks = EVEN.ranks if EVEN.included() else [hvd.rank()]
    for step in range(4):
        shards = [[a[step * SHARD : (step + 1) * SHARD] for a in data(rank)] for rank in ranks]
        alone.train_on_batch(*map(np.concatenate, zip(*shards, strict=True)))
    for ours, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
        tools.assert_close(ours, expected, atol=1e-6)


@scenario
def local_variables_follow_their_own_gradients(folder):
    rank, size = hvd.rank(), hvd.size()
    for passes, scales in ((1, True), (2, True), (1, False)):
        shared, local = tf.Variable([0.0]), tf.Variable([0.0, 0.0])
        optimizer = hvd.DistributedOptimizer(
            tools.Dynamic(keras.optimizers.SGD(1.0), 8.0),
            backward_passes_per_step=passes,
            scale_local_gradients=scales,
        )
        optimizer.register_local_var(local)

        @tf.function
        def step(factor, optimizer=optimizer, shared=shared, local=local):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(-shared * (rank + 1) - tf.gather(local, [0]) * factor)
            optimizer.apply(tape.gradient(loss, [shared, local]), [shared, local])

        for factor in [rank + 1.0] * passes + [3e38 if rank == 1 else 1.0] * passes:
            step(tf.constant(factor))
        assert (optimizer.skipped_steps.numpy(), optimizer.dynamic_scale.numpy()) == (1, 4)
        assert listed(shared) == [passes * (size + 1) / 2]
        assert listed(local) == [passes * (rank + 1) / (size if scales else 1), 0]
    with pytest.raises(ValueError, match="after the step was traced"):
        optimizer.register_local_var(shared)


@scenario
def a_local_layer_in_fit(folder):
    keras.utils.set_random_seed(hvd.rank())
    own = layers.Dense(2 + hvd.rank(), "tanh")  # not even the shapes agree
    model = keras.Sequential([layers.Dense(4), own, local_head := layers.Dense(1)])
    inner = keras.optimizers.Adam(0.01)
    optimizer = hvd.PartialDistributedOptimizer(inner, local_layers=[own, local_head])
    model.compile(optimizer, "mse", jit_compile=True)
    for _ in range(2):  # the second broadcast finds moments to leave alone
        fit(model, *data(hvd.rank()))
    assert optimizer.iterations.numpy() == 8
    hvd.assert_in_sync(model.layers[0].weights)
    assert len(set(listed(hvd.allgather(local_head.bias)))) == hvd.size()

    inner.global_clipnorm = 1.0
    with pytest.raises(ValueError, match="global_clipnorm"):
        optimizer.apply(list(map(tf.zeros_like, model.weights)), model.weights)


@scenario
def a_tape_s_local_overflow_is_skipped_by_all(folder):
    shared, own = keras.Variable(0.0), layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    own.build((1, 1))
    optimizer, variables = tools.Dynamic(keras.optimizers.SGD(1.0), 8.0), [shared, own.kernel]
    for factor in (hvd.rank() + 1.0, 3e38 if hvd.rank() == 1 else 1.0):
        with hvd.PartialDistributedGradientTape(tf.GradientTape(True), local_layers=own) as tape:
            loss = optimizer.scale_loss(-shared * hvd.rank() - own(tf.fill((1, 1), factor)))
        optimizer.apply(tape.gradient(loss, variables), variables)
    assert optimizer.skipped_steps.numpy() == 1 and shared.numpy() == (hvd.size() - 1) / 2
    assert own.kernel.numpy() == (hvd.rank() + 1) / hvd.size()
    tape.register_local_source(shared)
    local, reduced = tape.get_local_and_global_gradients(loss, [shared])
    assert not reduced and local[0][0] is shared and local[0][1] == -8 * hvd.rank() / hvd.size()


@scenario
def adasum_is_refused_under_gloo(folder):
    with pytest.raises(ValueError, match="needs MPI"):
        hvd.DistributedOptimizer(sgd(), op=hvd.Adasum)
    with pytest.raises(ValueError, match="needs MPI"):
        hvd.allreduce([1.0], op=hvd.Adasum)


@scenario
def adasum(folder):
    """It adds gradients that are orthogonal, and averages those that are parallel."""
    orthogonal, parallel = (keras.Variable(np.zeros(hvd.size(), "float32")) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(tools.Dynamic(keras.optimizers.SGD(1.0)), op=hvd.Adasum)
    for size in (np.inf if hvd.rank() == 1 else 1.0, 1e-3):
        gradients = [tf.one_hot(hvd.rank(), hvd.size()) * size, tf.ones(hvd.size()) * size]
        optimizer.apply([optimizer.scale_loss(-g) for g in gradients], [orthogonal, parallel])
    assert optimizer.skipped_steps.numpy() == 1
    assert listed(orthogonal) + listed(parallel) == approx([1e-3] * 2 * hvd.size())

    model = make("sparse")
    model.compile(
        hvd.DistributedOptimizer(tools.Dynamic(keras.optimizers.SGD(0.02), 64.0), op=hvd.Adasum),
        "mse",
    )
    losses = fit(
        model, *data(hvd.rank()), [hvd.callbacks.MetricAverageCallback()], epochs=5
    ).history["loss"]
    assert_identical(model)
    assert losses[-1] < losses[0]


class Custom(keras.optimizers.SGD):
    pass


@scenario
def resuming_from_other_files(folder):
    def factory(**settings):
        return hvd.DistributedOptimizer(Custom(**settings), op=hvd.Sum)

    x, y = data(hvd.rank())
    half, rate = 2 * SHARD, 0.1 / hvd.size()
    for suffix, options in (
        (".h5", {"custom_optimizers": [Custom], "op": hvd.Sum}),
        (".h5", {"custom_objects": {"Custom": factory}}),
        (".keras", {"custom_objects": {"Custom": factory}}),
    ):
        model = make(policy="float32")
        wrapper = tf_mixed.AdaptiveLossScaleOptimizer(Custom(rate, 0.5), 64.0)
        model.compile(hvd.DistributedOptimizer(wrapper, op=hvd.Sum), "mse", jit_compile=False)
        fit(model, x[:half], y[:half])
        model.save(path := folder / f"rank_{hvd.rank()}{suffix}")
        loaded = hvd.load_model(path, **options)
        assert type(loaded.optimizer.inner_optimizer) is Custom
        tools.assert_same(*(tools.values(m.optimizer.variables) for m in (loaded, model)))
        loaded = model if hvd.rank() == 1 else loaded  # as when only some ranks load
        fit(loaded, x[half:], y[half:])
        assert_like_one_process(loaded, "functional", sgd(), data(), tolerance=1e-6)


@scenario
def the_elastic_state_holds_scales_and_skips(folder):
    model = make()
    model.compile(hvd.DistributedOptimizer(tools.Adaptive(sgd())), "mse", jit_compile=False)
    state = hvd.elastic.KerasState(model, epoch=hvd.rank() + 5)
    model.optimizer.skipped_steps.assign(hvd.rank() + 1)
    state.sync()
    hvd.assert_in_sync(model.weights)
    assert (state.epoch, model.optimizer.skipped_steps.numpy()) == (5, 1)

    fit(model, *data(hvd.rank()))
    state.commit()
    committed = tools.values([*model.variables, *model.optimizer.variables])
    fit(model, *data(hvd.rank(), bad_step=1))
    state.epoch = 9
    assert model.optimizer.skipped_steps.numpy() == 2
    state.restore()
    tools.assert_same(tools.values([*model.variables, *model.optimizer.variables]), committed)
    assert state.epoch == 5


@scenario
def an_elastic_run_raises_an_error_that_is_not_horovod_s(folder):
    @hvd.elastic.run
    def train(state):
        os.environ["HOROVOD_ELASTIC"] = "1"
        raise tf.errors.UnknownError(None, None, "The disk is full.")

    with mock.patch.dict(os.environ), pytest.raises(tf.errors.UnknownError, match="disk is full"):
        train(hvd.elastic.TensorFlowState([tf.Variable(1.0)]))
