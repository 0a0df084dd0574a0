"""What each release saved opens whole. Never regenerate these files: users have them on disk.

Each model took three steps of Adam, the second of them with a loss of NaN.
"""

import pickle
import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_mixed
from tests.helpers import tools

pytestmark = pytest.mark.newest
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
WRAPPERS = ("adaptive", "dynamic", "fixed", "on_demand")
SAVED = {"2c3f1db": WRAPPERS, **dict.fromkeys(("c0ec347", "e1bdd41"), (*WRAPPERS, "autocast"))}


def unpacked(release, folder):
    shutil.unpack_archive(tools.ROOT / f"tests/data/release_{release}.zip", folder)
    return folder


@pytest.mark.parametrize(("release", "kind"), [(r, kind) for r in SAVED for kind in SAVED[r]])
def test_models_weights_and_pickles(release, kind, tmp_path):
    def path(ending):
        return tmp_path / f"{kind}.{ending}"

    unpacked(release, tmp_path)
    expected = list(np.load(path("npz")).values())
    with h5py.File(path("weights.h5")) as file:
        stored = {name: value[()] for name, value in file["optimizer/vars"].items()}
    model = keras.saving.load_model(path("keras"))
    fresh = keras.models.clone_model(model)
    fresh.compile(type(model.optimizer).from_config(model.optimizer.get_config()), "mse")
    fresh.load_weights(path("weights.h5"))
    pickled, alone = (
        pickle.loads(path(f"{x}.pickle").read_bytes()) for x in ("model", "optimizer")
    )

    pairs = [*((x, x.optimizer) for x in (model, fresh, pickled)), (model, alone)]
    for holder, optimizer in pairs:
        optimizer.build(holder.trainable_weights)
        tools.assert_same(tools.values(holder.weights + optimizer.variables), expected)
        optimizer.save_own_variables(store := {})
        tools.assert_same([store[name] for name in stored], stored.values())
    assert ("own.operand_levels" in stored) == ((release, kind) == ("e1bdd41", "autocast"))
    alone.apply_unscaled(list(map(tf.ones_like, model.trainable_weights)), model.trainable_weights)
    assert (alone.iterations.numpy(), alone.skipped_steps.numpy()) == (3, 1)


@pytest.mark.parametrize("release", SAVED)
def test_a_pickled_layer(release, tmp_path):
    layer = pickle.loads((unpacked(release, tmp_path) / "norm.pickle").read_bytes())
    saved = keras.saving.load_model(tmp_path / "on_demand.keras").layers[1]
    assert type(layer) is type(saved)
    tools.assert_same(layer.get_weights(), saved.get_weights())


@pytest.mark.parametrize("release", ["c0ec347", "e1bdd41"])
def test_an_export_of_autocast_runs_and_has_its_gradient(release, tmp_path):
    def results(function):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(X))
            y = function(x)
        return [y, tape.gradient(y, x)]

    exact = results(
        model := keras.saving.load_model(unpacked(release, tmp_path) / "autocast.keras")
    )
    tf_mixed.autocast(model)
    export = tf.saved_model.load(str(tmp_path / "export"))
    assert 0 < tools.worst_error(results(export.serve), exact) < 0.005
