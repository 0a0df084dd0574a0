"""The check stands behind each way in which Keras runs a model, and before a custom loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import checking, delicate, marks, tools
from tests.helpers.cases import chain
from tests.helpers.checking import MOVED, TARGETS, YEARS, kept, warned
from tf_mixed import finite
from tf_mixed.autocasting.check import checker, schedule, trial

X = delicate.X
METHODS = {
    "predict": lambda model: model.predict(YEARS, 8, verbose=0),
    "evaluate": lambda model: model.evaluate(YEARS, TARGETS, 8, verbose=0),
    "predict_on_batch": lambda model: model.predict_on_batch(YEARS),
    "test_on_batch": lambda model: model.test_on_batch(YEARS, TARGETS),
    "train_on_batch": lambda model: [model.train_on_batch(YEARS, TARGETS)][:0] or model.weights[0],
}


@pytest.mark.parametrize(
    ("method", "steps"),
    [*((name, 1) for name in METHODS), ("evaluate", 3), *marks.full([("predict", 3)])],
)
def test_the_first_batch_of_each_method(method, steps):
    def result(convert):
        model = convert(tools.build(checking.years, "float32"))
        model.compile(
            keras.optimizers.SGD(1.0), "mse", jit_compile=False, steps_per_execution=steps
        )
        return [np.asarray(METHODS[method](model))]

    exact = result(lambda model: model)
    assert tools.worst_error(result(lambda x: tf_mixed.autocast(x, check=False)), exact) > 0.02
    with pytest.warns(UserWarning, match=f"culprit.*{MOVED}"):
        assert tools.worst_error(result(tf_mixed.autocast), exact) < 0.02


def test_a_model_around_a_backbone_that_has_predicted_already():
    model = keras.Sequential([keras.Input((8,)), backbone := checking.years()])
    exact = model.predict_on_batch(YEARS)
    tf_mixed.autocast(backbone)
    assert MOVED in warned(model.predict_on_batch, YEARS)
    assert tools.worst_error([model.predict_on_batch(YEARS)], [exact]) < 0.02


@pytest.mark.parametrize("replace", ["set_weights", "checkpoint"])
def test_weights_that_are_replaced_between_requests(replace, tmp_path):
    model = checking.years()
    exact, weights = model(YEARS), model.get_weights()
    path = tf.train.Checkpoint(weights=[w.value for w in model.weights]).write(f"{tmp_path}/c")
    model.layers[1].moving_mean.assign(0.85 * weights[4])
    tf_mixed.autocast(model).compile(jit_compile=False)
    for _ in range(9):
        model.predict_on_batch(YEARS)
    if replace == "checkpoint":
        tf.train.Checkpoint(weights=[w.value for w in model.weights]).read(path)
    else:
        model.set_weights(weights)
    with pytest.warns(UserWarning, match=MOVED):
        assert tools.worst_error([model.predict_on_batch(YEARS)], [exact]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda inner: inner, *marks.full([tools.Adaptive])])
def test_weights_that_are_loaded_during_fit(wrap, monkeypatch):
    monkeypatch.setattr(schedule, "_FIRST_STEPS", (0, 4))
    model, x = delicate.attention()
    y = models.normal(*model(x).shape)
    tf_mixed.autocast(model, x).compile(
        wrap(recorder := tools.Recorder()), "mse", steps_per_execution=2
    )

    def load(epoch, logs):
        if epoch == 1:
            delicate.load_large_biases(model)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=load)]
    data = np.tile(x, (2, 1, 1)), np.tile(y, (2, 1, 1))
    assert MOVED in warned(model.fit, *data, 8, 4, 0, callbacks, shuffle=False)
    assert "attend" in kept(model) and not {"attention_output", "head"} & set(kept(model))
    found, output = recorder.gradients(), model.predict(x, verbose=0)
    tf_mixed.autocast(model, dtype="float32").compile(recorder := tools.Recorder(), "mse")
    model.train_on_batch(x, y)
    assert tools.worst_error([output, found[-2]], [model(x), recorder.gradients()[-2]]) < 0.02


def test_the_intervals_grow_and_one_graph_serves_all_checks(monkeypatch):
    def noted(method, into):
        return lambda *arguments: into.append(step) or method(*arguments)

    checks, traces = [], []
    monkeypatch.setattr(checker.Checker, "check", noted(checker.Checker.check, checks))
    monkeypatch.setattr(trial.Trial, "__init__", noted(trial.Trial.__init__, traces))
    model = tf_mixed.autocast(chain(X)[0])
    for step in range(4100):
        tf_mixed.autocast_check(model, model, X[: 8 - step % 3])
    assert checks == [0, 64, 512, 2048, 4096] and traces == [0]

    checks.clear()
    model.compile("sgd", "mse", jit_compile=False)
    for step in range(70):
        model.predict_on_batch(X)
        if step == 5:
            model.set_weights([weight + 9 for weight in model.get_weights()])
    assert checks == [0, 1, 2, 3, 6, 64] and traces == [0, 0]


def test_a_custom_loop_whose_step_has_run_already():
    model, x = delicate.waves()
    exact = model(x)
    step = tf.function(tf_mixed.autocast(model), autograph=False)
    assert tools.worst_error([step(x)], [exact]) > 0.02

    def compute_loss(x, y):
        return ops.mean((model(x) - y) ** 2)

    assert MOVED in warned(tf_mixed.autocast_check, model, compute_loss, x, X[:, :4])
    assert 0 < tools.worst_error([step(x)], [exact]) < 0.005
    with pytest.raises(ValueError, match="Call it outside"):
        tf.function(lambda: tf_mixed.autocast_check(model, compute_loss), autograph=False)()
    with pytest.raises(TypeError, match="a function of the batch"):
        tf_mixed.autocast_check(model, x)


@pytest.mark.slow
def test_on_a_card_a_model_that_runs_in_float32_raises_no_alarm_and_stays_right(monkeypatch):
    monkeypatch.setattr(finite, "on_cpu", lambda: False)
    exact = (model := checking.years())(many := np.tile(YEARS, (64, 1)))
    tf_mixed.autocast(model).compile("sgd", "mse", jit_compile=True)
    for _ in range(5):
        model.predict_on_batch(YEARS)
    assert "0 of 2" in tf_mixed.autocast_summary(model)
    assert tools.worst_error([model.predict_on_batch(many)], [exact]) < 0.02
