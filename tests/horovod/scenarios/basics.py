"""Each function runs on every rank: the optimizer, the tape, the callbacks, and resuming."""

import contextlib
import os
import signal
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from pytest import approx

import tf_mixed
import tf_mixed.horovod as hvd
from benchmarks.zoo import models
from tests.helpers import checking, delicate, tools
from tests.helpers.horovod.common import (
    SHARD,
    STEPS,
    Unbuilt,
    assert_identical,
    assert_like_one_process,
    data,
    fit,
    make,
    scenario,
    sgd,
    trained,
    without,
)
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import trial
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.cli.doctor import ranks as doctor
from tf_mixed.errors import UserError
from tf_mixed.fit import split
from tf_mixed.graph import walk
from tf_mixed.optimizers.base import scale_history_of
from tf_mixed.optimizers.per_layer.backward import trace


@scenario
def unbuilt_model_under_xla_with_a_nan_on_one_rank(folder):
    optimizer = hvd.DistributedOptimizer(tools.Adaptive(sgd()))
    model = trained("unbuilt", optimizer, bad_step=1, jit_compile=True)
    assert (optimizer.skipped_steps.numpy(), optimizer.dynamic_scale.numpy()) == (1, 2**14)
    assert_like_one_process(model, "unbuilt", sgd(), without(data(), 1))


@scenario
def autocast_with_a_bare_optimizer(folder):
    model = tf_mixed.autocast(make("functional", "float32"))
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=True)
    fit(model, *data(hvd.rank()))
    assert "1 of 2 products run in float16" in tf_mixed.autocast_summary(model)
    assert_like_one_process(model, "functional", sgd(), data())


def _with_a_jump_on_one_rank(rank):
    x, y = data(rank)
    y.reshape(STEPS, -1)[2, -1 if rank in (None, hvd.size() - 1) else slice(0)] *= 1e6
    return x, y


def _retaken_together(**how):
    model = tf_mixed.autocast(make("functional", "float32"))
    optimizer = hvd.DistributedOptimizer(tools.Adaptive(keras.optimizers.Adam(0.01)))
    model.compile(optimizer, "mse", **how)
    fit(model, *_with_a_jump_on_one_rank(hvd.rank()))
    assert optimizer.retaken_steps > 0 and optimizer.iterations.numpy() == STEPS
    saved = tools.values(scale_history_of(optimizer).values())
    tools.assert_same(saved, hvd.broadcast_object(saved, 0))
    joined = _with_a_jump_on_one_rank(None)
    assert_like_one_process(model, "functional", keras.optimizers.Adam(0.01), joined, None, 5e-4)
    return model


@scenario
def a_stale_scale_on_one_rank_has_all_retake_the_step(folder):
    model = _retaken_together(jit_compile=True)
    history = ScaleHistory.of(model.optimizer)
    if hvd.rank() == 1:  # as if only this rank had loaded a file
        history.divisors.assign(history.divisors * 2.0**-30)
        history.retakes.assign(history.read_retakes()._replace(debt=10**6))
    model.train_on_batch(*(part[:SHARD] for part in data(hvd.rank())))
    assert_identical(model)
    assert model.optimizer.iterations.numpy() == STEPS + 1


@scenario
def ranks_keep_the_same_products_in_float32(folder):
    """Only the last rank has the hard examples."""
    for in_fit in (True, False):
        model, x = tools.build(delicate.hard_examples_last, "float32")
        x = x[-8:] if hvd.rank() == hvd.size() - 1 else x[:8]
        tf_mixed.autocast(model).compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=False)
        with pytest.warns(UserWarning, match="culprit.* in float32 from now on"):
            if in_fit:
                fit(model, x, x[:, :4])
                assert_identical(model)
            else:
                tf_mixed.autocast_check(model, model, x)
        assert [product.layer.name for product in marking.kept_products(model)] == ["culprit"]


@scenario
def a_check_that_fails_on_one_rank_has_all_train_in_float32(folder):
    model, x = tools.build(delicate.waves, "float32")
    tf_mixed.autocast(model)
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=False)
    failure = mock.patch.object(trial.Trial, "run", side_effect=RuntimeError("on one rank"))
    with failure if hvd.rank() == 1 else contextlib.nullcontext():
        message = checking.warned(fit, model, x + hvd.rank(), x[:, :4])
    assert "on one rank" in message and "0 of 3" in tf_mixed.autocast_summary(model)
    assert_identical(model)


@scenario
def the_check_runs_no_collective_of_a_step(folder):
    """Only rank 0 has hard examples, and searches."""

    def step(model, batch, _):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((hvd.allgather(model(x, training=True) - y)) ** 2)
        weights = model.trainable_weights
        model.optimizer.apply(hvd.DistributedGradientTape(tape).gradient(loss, weights), weights)
        return {"loss": loss}

    parts = [keras.layers.Dense(16, name="culprit"), hvd.SyncBatchNormalization()]
    model = checking.with_step(step)([keras.Input((8,)), *parts, keras.layers.Dense(1)])
    tf_mixed.autocast(model).compile(sgd(), jit_compile=False)
    x = checking.YEARS - 2000 * bool(hvd.rank())
    assert checking.MOVED in checking.warned(fit, model, x, checking.TARGETS)
    assert checking.kept(model) == ["culprit"]
    assert_identical(model)


@scenario
def a_rank_that_predicts_alone_moves_a_product_amid_fit(folder):
    model, x = tools.build(delicate.hard_examples_last, "float32")
    optimizer = hvd.DistributedOptimizer(tools.Adaptive(sgd()))
    tf_mixed.autocast(model).compile(optimizer, "mse", jit_compile=True)

    def predict(epoch, logs):
        if hvd.rank() == epoch == 0:
            assert checking.MOVED in checking.warned(model.predict, x[-8:], verbose=0)

    fit(model, x[:8], x[:8, :4], [keras.callbacks.LambdaCallback(on_epoch_end=predict)], epochs=2)
    assert_identical(model)


@scenario
def a_plain_optimizer_behind_a_distributed_tape_skips_and_retakes_on_all_ranks(folder):
    def step(model, batch, _):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch[0]) - batch[1]) ** 2)
            loss = model.optimizer.scale_loss(loss) if scales else loss
        weights = model.trainable_weights
        model.optimizer.apply(hvd.DistributedGradientTape(tape).gradient(loss, weights), weights)
        return {"loss": loss}

    x, y = _with_a_jump_on_one_rank(hvd.rank())
    x[0] = np.nan if hvd.rank() == 1 else x[0]
    for scales in (False, True):  # noqa: B007
        parts = [keras.Input(x.shape[1:]), *map(keras.layers.Dense, (8, 8, y.shape[-1]))]
        model = tf_mixed.autocast(checking.with_step(step)(parts), check=False)
        model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
        fit(model, x, y)
        assert model.optimizer.iterations.numpy() == STEPS - 1
        assert_identical(model)


@scenario
def retakes_in_a_plain_graph(folder):
    _retaken_together(jit_compile=False, steps_per_execution=2)


@scenario
def bare_optimizer_in_a_graph(folder):
    optimizer = hvd.DistributedOptimizer(sgd(), groups=2, gradient_predivide_factor=4.0)
    model = trained("functional", optimizer, jit_compile=False, steps_per_execution=3)
    assert float(optimizer.scale_loss(1.0)) == 2**15
    assert_like_one_process(model, "functional", sgd(), data())


@scenario
def other_formats_get_no_scaling(folder):
    for policy, tolerance in (("float32", 1e-6), ("mixed_bfloat16", 0.03)):
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.SGD(0.1 / hvd.size(), 0.5), op=hvd.Sum
        )
        model = trained("unbuilt", optimizer, policy=policy, jit_compile=False)
        assert float(optimizer.scale_loss(1.0)) == 1
        assert_like_one_process(model, "unbuilt", sgd(), data(), tolerance=tolerance)


@scenario
def stock_wrapper_in_eager_execution(folder):
    inner = sgd()
    optimizer = hvd.DistributedOptimizer(tools.Stock(inner, 64.0))
    model = trained("unbuilt", optimizer, run_eagerly=True)
    assert optimizer.inner_optimizer is inner and optimizer.dynamic_scale.numpy() == 64
    assert_like_one_process(model, "unbuilt", sgd(), data())


@scenario
def sparse_gradients(folder):
    for dense in (False, True):
        optimizer = hvd.DistributedOptimizer(
            tools.Adaptive(keras.optimizers.SGD(0.1)), sparse_as_dense=dense
        )
        model = trained("sparse", optimizer, jit_compile=not dense, policy="float32")
        assert_like_one_process(model, "sparse", keras.optimizers.SGD(0.1), data(), tolerance=1e-6)


@scenario
def a_window_with_an_overflow(folder):
    optimizer = hvd.DistributedOptimizer(
        tools.Adaptive(sgd()), backward_passes_per_step=2, average_aggregated_gradients=True
    )
    model = make()
    model.compile(optimizer, "mse", jit_compile=True)
    history = fit(model, *data(hvd.rank(), 2, steps=6), [tf_mixed.OverflowGuard()])
    assert np.isfinite(history.history["loss"]).all()
    assert (optimizer.iterations.numpy(), optimizer.skipped_steps.numpy()) == (2, 1)
    joined = without(data(steps=6), 2, 3)
    assert_like_one_process(model, "functional", sgd(), joined, 2 * SHARD * hvd.size())


@scenario
def compression(folder):
    for size in (1e-12, 1e6, 6e4):
        value = size * np.linspace(1, 2, 7, dtype="float32")
        mean = hvd.allreduce(value * (1 + hvd.rank()), compression=hvd.Compression.fp16)
        np.testing.assert_allclose(mean, value * (hvd.size() + 1) / 2, rtol=2e-3)
    optimizer = hvd.DistributedOptimizer(
        tools.Dynamic(sgd(), 256.0), compression=hvd.Compression.fp16
    )
    model = trained("functional", optimizer, bad_step=2, jit_compile=True)
    assert_like_one_process(model, "functional", sgd(), without(data(), 2))


@scenario
def synchronised_batch_norm(folder):
    with pytest.warns(UserWarning, match="without XLA.*batch normalization"):
        model = trained(
            "batch norm", hvd.DistributedOptimizer(tools.Adaptive(sgd())), jit_compile=True
        )
    assert model.optimizer.skipped_steps.numpy() == 0  # one scale skips two
    assert_like_one_process(model, "plain batch norm", sgd(), data())
    if hvd.rank() == 0:
        model.save(folder / "batch_norm.keras")


def split_ops(model):
    """The op types of a split step: those under XLA, and those outside."""
    step = tf.function(split.split_step(model, model.train_step), autograph=False)
    ops = step.get_concrete_function(data(0)).graph.get_operations()
    compiled = walk.nested_ops([op for op in ops if trace.must_compile(op)])
    return {op.type for op in compiled}, {op.type for op in ops}


@scenario
def all_but_the_allreduce_is_compiled(folder):
    model = make()
    model.compile(hvd.DistributedOptimizer(tools.Adaptive(sgd())), "mse", jit_compile=True)
    compiled, outside = split_ops(model)
    assert {"MatMul", "AssignAddVariableOp", "IsFinite"} <= compiled - outside
    assert "HorovodAllreduce" in outside - compiled
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    with pytest.raises(ValueError, match="cannot be compiled by XLA"):
        step(data(0))


@scenario
def xla_needs_no_callback(folder):
    model = make(seed=0)
    model.compile(hvd.DistributedOptimizer(tools.Adaptive(sgd())), "mse", jit_compile=True)
    x, y = data(hvd.rank())
    model.train_on_batch(x[:SHARD], y[:SHARD])
    model.fit(x[SHARD:], y[SHARD:], SHARD, shuffle=False, verbose=0)
    assert model.jit_compile and model.train_function.is_split
    assert_like_one_process(model, "functional", sgd(), data())


@scenario
def an_optimizer_joins_only_a_tape_that_followed_its_loss(folder):
    variable = keras.Variable(1.0)
    shared, local = (tools.Dynamic(keras.optimizers.SGD(0.25), 1024.0) for _ in range(2))
    for factor in [np.nan if hvd.rank() == 1 else 1.0] * 4 + [1.0]:
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            tape.watch(copy := tf.identity(variable))  # so the tape never sees the variable
            loss = shared.scale_loss(copy * factor)
        shared.apply(tape.gradient(loss, [copy]), [variable])
    assert (shared.dynamic_scale.numpy(), variable.numpy()) == (1024, 0.75)
    if hvd.rank() == 0:  # this would hang if it were a collective
        local.apply([local.scale_loss(1.0)], [variable])
        assert variable.numpy() == 0.5


@scenario
def steps_that_cannot_be_split(folder):
    class Twice(Unbuilt):
        def train_step(self, data):
            super().train_step(data)
            return super().train_step(data)

    class Peeking(Unbuilt):
        def train_step(self, data):
            return {**super().train_step(data), "norm": tf.norm(self.head.kernel.value)}

    for cls, reason in ((Twice, "more than once"), (Peeking, "after applying gradients")):
        model = cls()
        model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=True)
        with pytest.warns(UserWarning, match=reason):
            logs = fit(model, *data(hvd.rank())).history
        assert_identical(model)
    assert logs["norm"] == approx([np.linalg.norm(model.head.kernel.numpy())])


@scenario
def tape_with_a_run_of_nans_on_one_rank(folder):
    model, optimizer = make(), tools.Adaptive(sgd(), 256.0)
    model.compile(optimizer)
    hvd.broadcast_variables(model.variables, 0)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((tf.cast(model(x), tf.float32) - y) ** 2))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)

    for batch in tf.data.Dataset.from_tensor_slices(data(hvd.rank(), [1, 2, 3], 6)).batch(SHARD):
        step(*batch)
    assert optimizer.dynamic_scale.numpy() == 256
    assert_like_one_process(model, "functional", sgd(), without(data(steps=6), 1, 2, 3))


@scenario
def the_doctor_s_checks_can_fail(folder):
    one_more = mock.patch.dict("os.environ", HOROVOD_SIZE=str(hvd.size() + 1))
    with one_more, pytest.raises(UserError, match="would train alone"):
        doctor.join()
    assert doctor.worst(("a", hvd.rank() == 0, "b")) == ("a", False, "On rank 1: b")
    with (
        mock.patch.object(doctor, "_device", lambda: "GPU"),
        pytest.raises(UserError, match="NCCL"),
    ):
        doctor.collective()
    with mock.patch.dict(doctor.LEAST_BANDWIDTH, CPU=1e9), pytest.raises(UserError, match="slow"):
        doctor.bandwidth()
    unwrapped = mock.patch.object(hvd, "DistributedOptimizer", lambda optimizer: optimizer)
    with unwrapped, pytest.raises(UserError, match="no longer hold the same weights"):
        doctor.stay_equal(compiled=False)


@scenario
def nothing_is_compiled_when_xla_is_off(folder):
    with mock.patch.dict(os.environ, TF_MIXED_NO_XLA="1"):
        model = make()
        optimizer = hvd.DistributedOptimizer(
            tools.Adaptive(sgd()), compression=hvd.Compression.fp16, backward_passes_per_step=2
        )
        model.compile(optimizer, "mse", jit_compile=False)
        graph = tf.function(model.train_step, autograph=False).get_concrete_function(data(0)).graph
    ops = walk.nested_ops(graph.get_operations())
    assert "HorovodAlltoall" in {op.type for op in ops} and not any(map(trace.must_compile, ops))


@scenario
def collectives(folder):
    assert hvd.pin_gpu() is None
    rank, size = hvd.rank(), hvd.size()
    variable = keras.Variable([float(rank)])
    assert hvd.allreduce(variable).numpy() == [(size - 1) / 2]
    assert hvd.allreduce(1, average=False) == size == hvd.local_size()
    assert hvd.allreduce(tf.constant(6e4, tf.float16)) == 6e4
    assert (
        hvd.allgather(variable).numpy().tolist()
        == hvd.allgather(rank).numpy().tolist()
        == [*range(size)]
    )
    assert hvd.broadcast(variable, 1).numpy() == [1]
    assert hvd.reducescatter(np.arange(size) * 1.0).numpy() == [rank]
    others = [keras.Variable(rank, dtype=dtype) for dtype in ("bfloat16", "uint32")]
    hvd.broadcast_variables([variable, *others], 1)
    assert [int(np.sum(v.numpy())) for v in (variable, *others)] == [1, 1, 1]


@scenario
def learning_rates_and_metrics(folder):
    rates = []
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.2, 1)
    decay = hvd.callbacks.LearningRateScheduleCallback(0.2, 0.5, start_epoch=1)
    record = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: rates.append(float(model.optimizer.learning_rate)),
        on_epoch_end=lambda _, logs: logs.update(rank=hvd.rank()),
    )
    best = hvd.callbacks.BestModelCheckpoint("loss")
    best.filepath = folder / f"best_{hvd.rank()}.keras"
    model = make(policy="float32")
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    callbacks = [warm_up, decay, record, hvd.callbacks.MetricAverageCallback(), best]
    history = fit(model, *data(hvd.rank()), callbacks, epochs=3).history
    assert rates == approx([*np.linspace(0.2 / hvd.size(), 0.2, 5)[1:], *[0.2] * 4, *[0.1] * 4])
    assert history["rank"] == [(hvd.size() - 1) / 2] * 3 and history["lr"] == approx(
        [0.2, 0.2, 0.1]
    )
    assert history["loss"] == hvd.broadcast_object(history["loss"], 0)
    assert Path(best.filepath).exists() == (hvd.rank() == 0)

    velocity = model.optimizer.momentums[0].numpy()
    decay._adjust(4)
    decay._correct_momentum()
    assert velocity.any()
    tools.assert_close(model.optimizer.momentums[0].numpy(), velocity / 4, rtol=1e-6)


@scenario
def uneven_shards_and_callbacks_on_rank_0(folder):
    model = make(policy="float32")
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    x, y = (array[: 7 if hvd.rank() == 0 else None] for array in data(hvd.rank()))
    decay = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, staircase=False, steps_per_epoch=9)
    callbacks = [hvd.callbacks.MetricAverageCallback(), decay]
    if hvd.rank() == 0:
        stop = keras.callbacks.EarlyStopping("loss", min_delta=99, mode="min")
        callbacks += [keras.callbacks.ModelCheckpoint(folder / "last.keras"), stop]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, x, y, callbacks, epochs=9, validation_data=(x, y) if hvd.rank() == 0 else None)
    assert any("ran out of data" in str(w.message) for w in caught) == (hvd.rank() > 0)
    assert model.optimizer.iterations.numpy() == 4
    assert_identical(model)

    # Here rank 0 decides to stop only after the ranks have closed the epoch.
    callbacks = [hvd.callbacks.MetricAverageCallback(), *callbacks[3:]]
    losses = fit(model, *data(hvd.rank()), callbacks, epochs=9).history["loss"]
    assert 0 not in losses and np.isfinite(losses[:2]).all()  # a third epoch is empty, so NaN
    assert model.optimizer.iterations.numpy() == 12


@scenario
def the_guard_stops_all_ranks(folder):
    model = make("plain batch norm")
    model.compile(hvd.DistributedOptimizer(tools.Adaptive(sgd())), "mse", jit_compile=True)
    guard, monitor = tf_mixed.OverflowGuard(3, 3), tf_mixed.LossScaleMonitor()
    x, y = data(hvd.rank(), steps=8)
    x[SHARD:] *= np.nan if hvd.rank() == 1 else 1
    with pytest.warns(UserWarning, match="bad input data" if hvd.rank() == 1 else "another rank"):
        history = fit(model, x, y, [guard, monitor], epochs=3).history
    assert guard.stopped and history["skipped_steps"] == [3] and np.isfinite(history["loss"][0])
    assert tf_mixed.all_finite(model.weights)
    assert not model.train_function.clients and model.jit_compile


@scenario
def ranks_that_drift_apart_are_stopped(folder):
    def nudge(batch, logs):
        if (batch, hvd.rank()) == (1, 1):
            model.layers[1].kernel.assign(
                np.nextafter(model.layers[1].kernel.numpy(), 9, dtype="f")
            )

    model = make(policy="float32")
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    with pytest.raises(RuntimeError, match="1 of 3 variables differ"):
        fit(model, *data(hvd.rank()), [keras.callbacks.LambdaCallback(on_train_batch_end=nudge)])
    model.compile(sgd(), "mse")
    with pytest.raises(RuntimeError, match="DistributedOptimizer"):
        fit(model, *data(hvd.rank()))


def resumable(folder, killed):
    """Two epochs on batches of 8 in all. Only rank 0 reads and writes the checkpoint."""
    path = folder / "resume.keras"
    model = make(policy="float32")
    model.compile(
        hvd.DistributedOptimizer(tools.Adaptive(keras.optimizers.Adam(0.05), 64.0, 3)), "mse"
    )
    if not killed and hvd.rank() == 0:
        model = hvd.load_model(path)

    def die(epoch, logs):
        hvd.allreduce(0)  # the checkpoint is written
        if killed and epoch == 1 and hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        keras.callbacks.LambdaCallback(on_epoch_begin=die),
    ]
    if hvd.rank() == 0:
        callbacks.append(keras.callbacks.ModelCheckpoint(path))
    x = models.normal(32, 3)
    shard = x[hvd.rank() :: hvd.size()]
    model.fit(
        *(shard, shard[:, :1], 8 // hvd.size(), 2, 0, callbacks),
        shuffle=False,
        initial_epoch=int(not killed),
    )
    assert model.optimizer.dynamic_scale.numpy() == 256
    assert_like_one_process(
        model,
        "functional",
        keras.optimizers.Adam(0.05),
        [np.tile(a, (2, 1)) for a in (x, x[:, :1])],
        8,
        1e-5,
    )


@scenario
def be_killed(folder):
    resumable(folder, killed=True)


@scenario
def resume(folder):
    resumable(folder, killed=False)
