"""Checkpoints, stops and resumes, on models that compile quickly."""

import json
import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import classification
import tf_mixed
from consistency import Trainer
from course import checkpoints, fingerprints, scores, script
from course.batches import Arrays
from course.errors import UserError
from course.ranks import Team
from course.run import Run
from course.vision import resnet
from tests.helpers import marks, tools
from tests.helpers.tutorials import samples

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = (X[:, 0] > 0).astype(int)


def build(rate=0.5, extra=lambda hidden: hidden, units=2):
    inputs = keras.Input((3,))
    hidden = keras.layers.Dropout(rate)(keras.layers.BatchNormalization()(inputs))
    return keras.Model(inputs, keras.layers.Dense(units)(extra(hidden)))


def fit(folder, *flags, x=X, y=Y, build=build, inner=keras.optimizers.Adam, classes=("a", "b")):
    """The least script that uses `Run`, and the one that wrote the runs in `tests/data`."""
    parser = script.parser("test", "", epochs=2, batch_size=4)
    options, examples = parser.parse_args(["--output", str(folder), *flags]), Arrays(x, y)
    run = Run(options, Team(), {"classes": list(classes)}, examples, (examples, scores.accuracy))
    model = tools.build(build)
    optimizer = tf_mixed.AdaptiveLossScaleOptimizer(inner(run.schedule(0.1)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)
    run.resume(model)
    if steps := run.steps_left:
        callbacks = [tf_mixed.OverflowGuard(), run]
        model.fit(
            run.batches(), steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
        )
    run.finish()
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def old_run(folder, number):
    shutil.copy(
        tools.ROOT / f"tests/data/run_{number}.weights.h5", folder / "checkpoint.weights.h5"
    )


def state(model):
    return tools.values([*model.weights, *model.optimizer.variables])


@pytest.mark.slow
def test_a_stopped_run_ends_as_an_unbroken_one(tmp_path, capsys):
    whole = fit(tmp_path / "whole")
    assert "validation at step 4" in capsys.readouterr().out
    assert whole.optimizer.iterations.numpy() > 1  # or a lost state would equal a kept one
    (tmp_path / "stop").touch()
    fit(tmp_path)
    assert not {"stop", "result.json"} & {path.name for path in tmp_path.iterdir()}
    tools.assert_same(state(fit(tmp_path)), state(whole))
    assert "at step 1 of 8" in capsys.readouterr().out
    assert samples.result(tmp_path) == samples.result(tmp_path / "whole")
    tools.assert_same(keras.saving.load_model(tmp_path / "model.keras").weights, whole.weights)

    # A finished run is left as it is, and another run does not take its folder.
    tools.assert_same(state(fit(tmp_path)), state(whole))
    for flag, message in (
        ("--batch-size=8", "global batch 4, and this one has 8"),
        ("--learning-rate=1", "--learning-rate None, and this one has 1"),
        ("--epochs=1", "8 steps, and this one has 4"),
    ):
        with pytest.raises(UserError, match=message):
            fit(tmp_path, flag)
    assert samples.result(tmp_path)["steps"] == 8


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("finished run")
@pytest.mark.parametrize("flags", [[], ["--epochs=3"]])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"build": lambda: build(extra=keras.layers.ReLU())}, "was Dense, and is now ReLU"),
        ({"build": lambda: build(extra=keras.layers.Dropout(0.1))}, "is now Dropout"),
        ({"build": lambda: build(extra=keras.ops.negative)}, "gives other outputs"),
        (
            {"build": lambda: build(rate=0.2)},
            "rate of its Dropout .* was 0.5, and is now 0.2",
        ),
        ({"build": lambda: build(units=3)}, "units of its Dense"),
        ({"inner": keras.optimizers.SGD}, "was Adam, and is now SGD"),
        ({"x": np.vstack([X[:-1], X[:1]])}, "on other data"),
        ({"y": 1 - Y}, "on other data"),
    ],
)
def test_another_model_or_other_data_is_refused_and_nothing_lost(finished, flags, change, message):
    before = contents(finished)
    with pytest.raises(UserError, match=message):
        fit(finished, *flags, **change)
    assert contents(finished) == before and len(before) == 3


@pytest.mark.parametrize("number", [1, 2])
def test_a_released_checkpoint_resumes(tmp_path, number, capsys):
    old_run(tmp_path, number)
    model = fit(tmp_path)
    assert "Resuming" in capsys.readouterr().out and samples.result(tmp_path)["steps"] == 8
    with np.load(tools.ROOT / f"tests/data/run_{number}.npz") as saved:
        tools.assert_same(state(model), list(saved.values()))


def test_a_finished_run_without_fingerprints_is_not_overwritten(tmp_path, capsys):
    old_run(tmp_path, 1)
    fit(tmp_path)
    before = contents(tmp_path)
    fit(tmp_path, build=lambda: build(extra=keras.layers.ReLU()))
    assert contents(tmp_path) == before and "finished already" in capsys.readouterr().out


@pytest.mark.slow
def test_format_1_trains_on_and_its_classes_are_cleaned(tmp_path):
    old_run(tmp_path, 1)
    with h5py.File(tmp_path / "checkpoint.weights.h5", "a") as file:
        saved = json.loads(file.attrs["run"])
        saved["settings"]["classes"] = ["a ", "ne\u0301gatif"]
        file.attrs["run"] = json.dumps(saved)
    optimizer = fit(tmp_path, "--epochs=3", classes=["a", "n\xe9gatif"]).optimizer
    assert optimizer.iterations.numpy() + optimizer.skipped_steps.numpy() == 12
    with pytest.raises(UserError, match="on other data"):
        fit(tmp_path, "--epochs=3", classes=["a", "n\xe9gatif"], y=1 - Y)


def test_rounding_and_randomness_are_no_change_of_the_model():
    def noisy():
        return keras.Sequential(
            [keras.layers.Lambda(lambda x: tf.random.normal((16, 3), dtype=x.dtype))]
        )

    exact = fingerprints.of_outputs(tools.build(build, "float32"), X)
    assert exact != fingerprints.of_outputs(half := tools.build(build), X)
    assert not fingerprints.computes_otherwise(exact, half, X)
    assert not fingerprints.computes_otherwise(fingerprints.of_outputs(noisy(), X), noisy(), X)


class Own(keras.Model):
    """As people write one: with an argument, and no `get_config`."""

    sign = 1

    def __init__(self, classes, **keywords):
        super().__init__(**keywords)
        self.head = keras.layers.Dense(classes)

    def call(self, images):
        return self.sign * self.head(keras.ops.mean(images, (1, 2)))


def sequential(classes):
    return keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(classes)])


def classify(root, *flags):
    flags = ["--model=resnet8", "--image-size=32", "--batch-size=4", "--learning-rate=1", *flags]
    classification.main([*flags, f"--data={root / 'data'}", f"--output={root}"])


@pytest.mark.slow
@pytest.mark.parametrize("make", [Own, *marks.full([sequential])])
def test_a_model_of_one_s_own_is_trained_resumed_and_saved(tmp_path, monkeypatch, make):
    monkeypatch.setitem(resnet.MODELS, "resnet8", lambda shape, classes: make(classes))
    samples.image_folders(tmp_path / "data")
    (tmp_path / "stop").touch()
    classify(tmp_path, "--steps=12")
    assert not (tmp_path / "model.keras").exists()
    classify(tmp_path, "--steps=12")
    colours = np.float32([[0, 0, 1], [1, 0, 0]])[:, None, None] * np.ones((32, 32, 1), "float32")
    if make is Own:
        (model := Own(2))(colours)
        model.load_weights(tmp_path / "model.weights.h5")
    else:
        model = keras.saving.load_model(tmp_path / "model.keras")
    assert np.argmax(model(colours), -1).tolist() == [0, 1] and not model.compiled

    before, path = contents(tmp_path), tmp_path / "data/red/3.png"
    path.write_bytes(path.read_bytes())  # a new date is no change
    classify(tmp_path, "--steps=12")
    if make is Own:
        with monkeypatch.context() as patch, pytest.raises(UserError, match="gives other outputs"):
            patch.setattr(Own, "sign", -1)
            classify(tmp_path, "--steps=12")
    shutil.copy(tmp_path / "data/blue/3.png", path)
    with pytest.raises(UserError, match="on other data"):
        classify(tmp_path, "--steps=12")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_subclass_that_gains_a_config_is_saved_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(resnet.MODELS, "resnet8", lambda shape, classes: Own(classes))
    samples.image_folders(tmp_path / "data")
    classify(tmp_path, "--steps=2")
    (model := Own(2))(tf.zeros((1, 32, 32, 3)))
    model.load_weights(tmp_path / "model.weights.h5")
    monkeypatch.setattr(Own, "get_config", lambda self: {"classes": 2})
    classify(tmp_path, "--steps=2")
    whole = keras.saving.load_model(tmp_path / "model.keras", {"Own": Own})
    tools.assert_same(whole.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_run_that_skips_every_step_fails_with_the_cause(tmp_path, monkeypatch):
    spoiled = Arrays(np.full((64, 2, 2, 3), np.nan, "float32"), np.zeros(64, int))
    monkeypatch.setattr(classification, "load", lambda *_: (spoiled, spoiled, ["a", "b"]))
    monkeypatch.setitem(resnet.MODELS, "resnet8", lambda shape, classes: sequential(classes))
    with tools.ignoring("were skipped"), pytest.raises(UserError, match="input"):
        classify(tmp_path, "--steps=200", "--precision=float32")
    assert not (tmp_path / "result.json").exists()


def test_the_package_s_refusals_are_one_line_and_a_bug_keeps_its_traceback():
    with pytest.raises(SystemExit, match=r"^error: `dtype` must be"):
        script.run(lambda: tf_mixed.autocast(build(), dtype="int8"))
    with pytest.raises(ValueError, match="invalid literal"):
        script.run(lambda: int("x"))


def test_a_damaged_checkpoint_is_named_and_kept(tmp_path):
    (path := tmp_path / "checkpoint.weights.h5").write_text("half")
    with pytest.raises(UserError, match="is damaged"):
        fit(tmp_path)
    with pytest.raises(KeyboardInterrupt), checkpoints.replacing(path) as partial:
        partial.write_text("other")
        raise KeyboardInterrupt
    assert path.read_text() == "half"


def trainer(optimizer, **keywords):
    """Two weights at 1, whose gradients are the means of the batch's columns."""

    def network():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        return keras.Sequential([keras.Input((2,)), layer])

    def loss(network, batch):
        return tf.reduce_mean(tf.cast(network(batch[0]), tf.float32))

    keras.mixed_precision.set_global_policy("mixed_float16")
    return Trainer(network, loss, optimizer, **keywords)


def step(trainer, *rows):
    trainer.step((tf.constant(rows, tf.float32),))
    return [model.weights[0].numpy().ravel() for model in (trainer.network, trainer.average)]


def test_micro_batches_add_up_and_the_average_ignores_a_skipped_step():
    loop = trainer(tf_mixed.AdaptiveLossScaleOptimizer(keras.optimizers.SGD(1.0)), micro_batches=2)
    after = step(loop, [1, 2], [3, 6])
    np.testing.assert_allclose(after, [[-1, -3], [1 - 2 * 9 / 11, 1 - 4 * 9 / 11]], rtol=1e-6)
    tools.assert_same(step(loop, [1, 2], [np.nan, 6]), after)
    assert loop.bad_steps.numpy() == 1


@pytest.mark.parametrize(("zero_nans", "expected"), [(False, [1, 1]), (True, [1, 0])])
def test_zeroing_applies_the_small_part_of_a_gradient_and_drops_the_large(zero_nans, expected):
    optimizer = tf_mixed.FixedLossScaleOptimizer(keras.optimizers.SGD(1.0), 1024)
    loop = trainer(optimizer, zero_nans=zero_nans)
    assert step(loop, [100, 1])[0].tolist() == expected and loop.bad_steps.numpy() == 1
