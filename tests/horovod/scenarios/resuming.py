"""Scenarios in which the ranks must be right without being told, above all after a kill."""

import keras
import numpy as np
import pytest
from keras import layers

import tf_mixed
import tf_mixed.horovod as hvd
from tests.helpers import preempted, tools
from tests.helpers.horovod.common import (
    SHARD,
    assert_identical,
    assert_like_one_process,
    data,
    make,
    scenario,
    sgd,
)
from tf_mixed.autocasting import marking


def fit(model, *callbacks):
    model.fit(*data(hvd.rank()), SHARD, shuffle=False, verbose=0, callbacks=list(callbacks))


def distributed(model, optimizer=sgd, **how):
    model.compile(hvd.DistributedOptimizer(optimizer()), "mse", **how)
    return model


@scenario
def fit_starts_the_ranks_alike(folder):
    for kind in ("functional", "unbuilt"):
        fit(model := distributed(make(kind, "float32")))
        assert_identical(model)
    fit(model := distributed(make(policy="float32")))
    assert_like_one_process(model, "functional", sgd(), data(), tolerance=1e-6)
    model = distributed(make(policy="float32"), lambda: keras.optimizers.SGD(0.0))
    of_root = hvd.broadcast_object(model.get_weights(), 1)
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(1))
    tools.assert_same(model.get_weights(), of_root)


@scenario
def keras_s_synchronized_norm_sees_the_joined_batch(folder):
    def normalized(synchronized):
        keras.utils.set_random_seed(0)
        norm = layers.BatchNormalization(momentum=0.5, synchronized=synchronized)
        return keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), norm, layers.Dense(1)])

    (alone := normalized(False)).compile(sgd(), "mse")
    alone.fit(*data(), SHARD * hvd.size(), shuffle=False, verbose=0)
    for cast, tolerance in ((lambda model: model, 1e-5), (tf_mixed.autocast, 0.01)):
        fit(model := distributed(cast(normalized(True))))
        assert_identical(model)
        assert tools.worst_error(model.get_weights(), alone.get_weights()) < tolerance


@scenario
def rank_0_loads_and_the_others_build_under_autocast(folder):
    def new(cast=tf_mixed.autocast):
        return distributed(preempted.built("float16", hvd.rank(), cast))

    unbroken = preempted.fit(new(), rank=hvd.rank(), epochs=1)
    if hvd.rank() == 0:
        unbroken.save(folder / "cast.keras")
        plain = preempted.built("float32", cast=lambda model: model)
        plain.compile(sgd(), "mse")
        plain.train_on_batch(*preempted.data())
        plain.save(folder / "plain.keras")
    model = hvd.load_model(folder / "cast.keras") if hvd.rank() == 0 else new()
    for each in (model, unbroken):
        preempted.fit(each, rank=hvd.rank(), epochs=1)
    tools.assert_same(model.get_weights(), unbroken.get_weights())

    model = hvd.load_model(folder / "plain.keras") if hvd.rank() == 0 else new()
    assert_identical(preempted.fit(model, rank=hvd.rank(), epochs=1))
    assert "2 of 2 products" in tf_mixed.autocast_summary(model)


@scenario
def ranks_that_differ_in_autocast_are_told(folder):
    for how, named in [
        (None, "has none"),
        ({"check": False}, "check=False"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"keep_float32": layers.Dense}, "keep_float32"),
    ]:
        model = make(policy="float32")
        if hvd.rank() == 0 or how:
            tf_mixed.autocast(model, **(how if hvd.rank() else {}))
        with pytest.raises(ValueError, match=f"differ in `autocast`.*{named}"):
            fit(distributed(model))
        with pytest.raises(ValueError, match=f"differ in `autocast`.*{named}"):
            tf_mixed.autocast_check(model, model, data(0)[0])


@scenario
def what_one_rank_has_loaded_or_moved_reaches_all(folder):
    model = distributed(preempted.built("float16 lora"))
    if hvd.rank() == 1:
        (kernel := model.layers[0]._kernel).assign(kernel.numpy() * np.float32(1.0001) + 1e-6)
    assert_identical(preempted.fit(model, rank=hvd.rank(), epochs=1))

    model = tf_mixed.autocast(make(policy="float32"), check=False)
    marking.restore_kept(model.layers[-1], [(0, False)] * (hvd.rank() == 0))
    fit(distributed(model))
    assert len(marking.kept_products(model)) == 1


@scenario
def one_rank_loads_its_model_again(folder):
    norm = layers.BatchNormalization(synchronized=True)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4), norm, layers.Dense(1)])
    fit(distributed(tf_mixed.autocast(model, check=False)))
    for _ in range(2):
        tf_mixed.autocast_check(model, model, data(0)[0])
        model.train_on_batch(*data(hvd.rank()))
        assert_identical(model)
        if hvd.rank() == 0:
            model.save(folder / "again.keras")
            model = hvd.load_model(folder / "again.keras")


def killed_and_resumed(seed, folder):
    weights, optimizer, step = preempted.drawn(seed)

    def run(start, *callbacks, **how):
        model = distributed(preempted.built(weights, start), preempted.OPTIMIZERS[optimizer])
        return preempted.fit(model, *callbacks, rank=hvd.rank(), **how)

    def backup():
        return [keras.callbacks.BackupAndRestore(folder / f"backup{seed}")] * (hvd.rank() == 0)

    run(hvd.rank(), *backup(), killed_at=step)
    tools.assert_same(run(7 + hvd.rank(), *backup()).get_weights(), run(hvd.rank()).get_weights())


@scenario
def a_run_is_killed_at_a_random_step(folder):
    for seed in (2, 3):
        killed_and_resumed(seed, folder)


@scenario
def more_runs_are_killed(folder):
    for seed in (0, 1, 4, 5, 8, 11):
        killed_and_resumed(seed, folder)


@scenario
def the_best_model_outlives_a_kill(folder):
    def run(name, **how):
        model = distributed(preempted.built("float32"))
        best = keras.callbacks.ModelCheckpoint(
            folder / f"{name}.keras", "loss", mode="max", save_best_only=True
        )
        backup = keras.callbacks.BackupAndRestore(folder / f"backup_of_{name}")
        average = hvd.callbacks.MetricAverageCallback()
        return preempted.fit(model, average, best, backup, rank=hvd.rank(), **how)

    first_epoch = run("first", epochs=1).get_weights()  # has the highest loss
    run("best", killed_at=preempted.STEPS + 1)
    assert run("best").history.epoch == [1, 2]
    tools.assert_same(hvd.load_model(folder / "best.keras").get_weights(), first_epoch)
