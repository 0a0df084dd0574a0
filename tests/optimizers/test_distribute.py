import functools
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD
from pytest import approx

from benchmarks.zoo import models
from tests.helpers import marks, tools, workers

WINDOWS = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_overwrite_frequency": 2}


@functools.cache
def on_one_device(wrapper, **inner_settings):
    (state,) = workers.train(tf.distribute.get_strategy(), wrapper, **inner_settings)
    return state


def assert_like_one_device(replicas, wrapper, **inner_settings):
    alone = on_one_device(wrapper, **inner_settings)
    tools.assert_same(*replicas)
    assert tools.worst_error(replicas[0][:7], alone[:7]) < 1e-3  # six weights and the scale


@pytest.mark.xdist_group("one device")
@pytest.mark.parametrize(
    ("wrapper", "inner_settings"),
    [("adaptive", WINDOWS), ("dynamic", {}), *marks.full([("adaptive", {}), ("fixed", WINDOWS)])],
    indirect=["wrapper"],
)
def test_mirrored_replicas_equal_one_device(mirrored, wrapper, inner_settings):
    assert_like_one_device(
        workers.train(mirrored, wrapper, **inner_settings), wrapper, **inner_settings
    )


@pytest.mark.parametrize(
    ("wrapper", "compiled"),
    [("adaptive", True), ("dynamic", False), ("fixed", True)],
    indirect=["wrapper"],
)
@pytest.mark.parametrize(
    ("gradients", "clip", "expected"),
    [
        ((1, np.inf), {}, 1),
        ((3e38, 3e38), {}, 1),
        ((3, 4), {"global_clipnorm": 1}, 0),
        ((1, 2), {}, -2),
    ],
)
def test_replicas_reduce_then_check_then_clip(
    mirrored, wrapper, compiled, gradients, clip, expected
):
    with mirrored.scope():
        toy = tools.Toy(wrapper(SGD(1.0, **clip), 1.0), "eager")

    def replica():
        toy._train(
            tf.constant(gradients, tf.float32)[
                tf.distribute.get_replica_context().replica_id_in_sync_group
            ]
        )

    with tools.ignoring("eager"):
        tools.in_mode("graph" if compiled else "eager", lambda: mirrored.run(replica))()
    copies = mirrored.experimental_local_results(toy.variable.value)
    assert [copy.numpy()[0] for copy in copies] == approx([expected] * 2, abs=1e-6)


@pytest.mark.parametrize(
    "builder", [models.mlp, *marks.full([lambda: models.deep_sigmoid(12), models.transformer])]
)
def test_fit_gives_float32_s_gradients(mirrored, builder):
    with mirrored.scope():
        ours = tools.fitted_gradients(builder, tools.Adaptive)
    assert tools.worst_error(ours, tools.fitted_gradients(builder)) < 0.01


def test_sparse_gradients_are_summed(mirrored):
    with mirrored.scope():
        table = keras.Variable(np.ones((3, 1), "float32"))
        optimizer = tools.Dynamic(SGD(0.1, clipnorm=9.0))

    def replica():
        row = tf.distribute.get_replica_context().replica_id_in_sync_group
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.gather(table.value, [0, row])))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    tf.function(lambda: mirrored.run(replica))()
    assert table.numpy().ravel() == approx([0.7, 0.9, 1])


@pytest.mark.xdist_group("one device")
@pytest.mark.full
def test_two_workers_equal_one_device(tmp_path):
    launcher = Path(workers.__file__).with_name("start_workers.py")
    result = tools.run([*tools.on_loopback(), sys.executable, launcher, workers.__file__, tmp_path])
    assert result.returncode == 0, result.stderr
    # When this fails, Keras has mended `fit`: test it here, and update docs/optimizers.md.
    assert result.stdout.count("Keras cannot fit") == 2
    for name, wrapper in tools.WRAPPERS.items():
        states = [list(np.load(tmp_path / f"{name}_{i}.npz").values()) for i in (0, 1)]
        assert_like_one_device(states, wrapper)
