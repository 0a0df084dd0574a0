import pickle
import signal

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import Adam

from benchmarks.zoo import models
from tests.helpers import marks, resume, tools
from tf_mixed.optimizers import saving

DATA = tools.ROOT / "tests" / "data"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adaptive", *marks.full(["dynamic", "fixed"])])
def test_resume_in_a_new_process_and_after_a_kill_is_exact(kind, tmp_path):
    model = resume.compiled(kind)
    resume.train(model, range(resume.SAVED_AT))
    resume.save(model, tmp_path)
    expected = resume.train(model, range(resume.SAVED_AT, resume.STEPS))
    assert model.optimizer.iterations.numpy() == 4  # two skips, and windows of two steps

    result = tools.run_python(resume.__file__, kind, tmp_path)
    assert result.returncode == -signal.SIGKILL, result.stderr
    for form in resume.FORMATS:
        tools.assert_same(list(np.load(tmp_path / f"{form}.npz").values()), expected)
    epochs, resumed = resume.fit_with_backup(kind, tmp_path)
    assert epochs[0] == resume.SAVED_AT
    tools.assert_same(resumed, expected)


@pytest.mark.parametrize("kind", resume.KINDS)
def test_every_setting_survives_and_an_untrained_model_saves(kind, tmp_path):
    model = resume.compiled(kind)
    model.save(tmp_path / "model.keras")
    config = keras.saving.load_model(tmp_path / "model.keras").optimizer.get_config()
    assert config == model.optimizer.get_config()
    settings = {"fixed": {"scale": 100.0}, "paper": resume.PAPER}.get(kind, resume.OUTER)
    assert settings.items() <= config.items()


def test_an_optimizer_pickles_on_its_own(wrapper):
    toy = tools.Toy(wrapper(Adam(0.1)))
    toy.step(1, np.inf)
    copy = pickle.loads(pickle.dumps(toy.optimizer))
    copy.build([toy.variable])
    tools.assert_same(tools.values(copy.variables), tools.values(toy.optimizer.variables))


def small(optimizer, depth=1, steps=0, **compile_arguments):
    model, x, y, settings = tools.build(lambda: models.deep_sigmoid(depth))
    model.compile(optimizer, **settings, **compile_arguments)
    model.optimizer.build(model.trainable_variables)
    for _ in range(steps):
        model.train_on_batch(x, y)
    assert model.optimizer.iterations.numpy() == steps
    return model


@pytest.fixture(scope="module", params=["stock", "bare"])
def saved_by_keras(request, tmp_path_factory):
    inner, path = Adam(), tmp_path_factory.mktemp("saved") / "keras.weights.h5"
    saver = tools.Stock(inner, 512.0) if request.param == "stock" else inner
    small(saver, steps=2, auto_scale_loss=False).save_weights(path)
    return request.param, inner, path


@pytest.mark.xdist_group("saved")
def test_weights_saved_by_keras_load_with_their_moments(wrapper, saved_by_keras):
    saved_with, inner, path = saved_by_keras
    model = small(wrapper(Adam(), 8.0))
    model.load_weights(path)
    tools.assert_same(
        *(tools.values(o.variables) for o in (model.optimizer.inner_optimizer, inner))
    )
    takes_scale = saved_with == "stock" and wrapper is not tools.Fixed
    assert model.optimizer.dynamic_scale.numpy() == (512 if takes_scale else 8)


@pytest.fixture(scope="module")
def saved_adam(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "adam.weights.h5"
    small(tools.Adaptive(Adam(), 512.0), steps=2).save_weights(path)
    return path


@pytest.mark.xdist_group("saved")
@pytest.mark.parametrize(
    ("inner", "difference"),
    [
        (keras.optimizers.Adamax, "belongs to Adam, and the inner optimizer is Adamax"),
        (lambda: Adam(amsgrad=True), "10 arrays where the optimizer has 14"),
    ],
)
def test_state_that_does_not_fit_is_named_and_not_half_loaded(saved_adam, inner, difference):
    model = small(tools.Adaptive(inner()))
    before = tools.values(model.optimizer.variables)
    with pytest.warns(UserWarning, match=difference):
        model.load_weights(saved_adam)
    tools.assert_same(tools.values(model.optimizer.variables), before)


def test_a_shape_that_differs_is_named():
    saver, loader = tools.Dynamic(Adam()), tools.Dynamic(Adam())
    saver.build([keras.Variable(np.zeros(2))])
    loader.build([keras.Variable(np.zeros(3))])
    saver.save_own_variables(store := {})
    with pytest.warns(UserWarning, match=r"shape \(2,\) for .*momentum', which has shape \(3,\)"):
        loader.load_own_variables(store)


@pytest.mark.xdist_group("saved")
def test_per_layer_state_that_is_dropped_is_named(saved_adam):
    model = small(tools.Dynamic(Adam()))
    with pytest.warns(UserWarning, match="variable_slots"):
        model.load_weights(saved_adam)
    assert model.optimizer.iterations.numpy() == 2


def test_a_later_format_is_refused(tmp_path):
    model, path = small(tools.Dynamic(Adam())), tmp_path / "a.weights.h5"
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        file["optimizer/vars/format_version"][()] = saving.FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="Upgrade tf-mixed"):
        model.load_weights(path)


@pytest.mark.parametrize("kind", ["adaptive", "dynamic", "fixed"])
@pytest.mark.newest
def test_models_saved_in_format_1_open_whole(kind):
    """Never regenerate these files: they stand for what users have on disk."""
    model = keras.saving.load_model(DATA / f"format_1_{kind}.keras")
    expected = np.load(DATA / f"format_1_{kind}.npz")
    tools.assert_same(
        tools.values(model.weights + model.optimizer.variables), list(expected.values())
    )
    resume.train(model, [5])
    assert model.optimizer.iterations.numpy() == 2


def test_a_checkpoint_restores_moving_averages_into_an_unbuilt_optimizer(wrapper, form, tmp_path):
    saver, loader = (tools.Toy(wrapper(Adam(0.1, use_ema=True))) for _ in range(2))
    saver.step(1, 2, 3)
    path = tf.train.Checkpoint(w=saver.variable, o=saver.optimizer).write(str(tmp_path / "a"))
    tf.train.Checkpoint(w=loader.variable, o=loader.optimizer).read(path)
    assert loader.step(4) == saver.step(4)
    tools.assert_same(*(tools.values(toy.optimizer.variables) for toy in (loader, saver)))


def test_a_training_function_exports_as_a_saved_model(wrapper, form, tmp_path):
    toy, module = tools.Toy(wrapper(keras.optimizers.SGD(0.25))), tf.Module()
    toy.step(1)
    module.weight, module.optimizer, module.step = toy.variable.value, toy.optimizer, toy._step
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step(tf.constant(1.0))
    assert loaded.weight.numpy() == 0.5


@pytest.mark.parametrize("kind", ["adaptive", "dynamic", "fixed"])
@pytest.mark.newest
def test_checkpoints_of_format_1_open_whole(kind):
    """The state in the `.keras` files, as that release wrote it to a `tf.train.Checkpoint`."""
    saved = keras.saving.load_model(DATA / f"format_1_{kind}.keras")
    optimizer = type(saved.optimizer).from_config(saved.optimizer.get_config())
    optimizer.build(saved.trainable_weights)
    tf.train.Checkpoint(**{kind: optimizer}).read(
        str(DATA / "format_1_checkpoint")
    ).expect_partial()
    tools.assert_same(tools.values(optimizer.variables), tools.values(saved.optimizer.variables))


def test_dropout_goes_on_with_its_next_masks(tmp_path):
    x, path = models.normal(8, 4), tmp_path / "a.keras"
    dropout = layers.Dropout(0.5, seed=1)
    model = keras.Sequential([keras.Input((4,)), dropout, layers.Dense(4)])
    model.compile(tools.Dynamic(Adam()), "mse", run_eagerly=True)

    def trained(model):
        model.fit(x, x, 4, verbose=0, shuffle=False)
        return model.get_weights()

    trained(model)
    model.save(path)
    unbroken = trained(model)
    tools.assert_same(trained(keras.saving.load_model(path)), unbroken)
    (anew := keras.saving.load_model(path)).layers[0].seed_generator.state.assign([1, 0])
    assert tools.worst_error(trained(anew), unbroken) > 0


X = models.normal(8, 4)


class OwnStep(keras.Sequential):
    """Only the first step shows which variables it trains, so a state stays pending until then."""

    def train_step(self, data):
        return super().train_step(data)


def unbuilt(inner, wrap=tools.Adaptive, kind=keras.Sequential):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((4,)), layers.Dense(4, name="dense")], name="net")
    model.compile(wrap(inner), "mse", jit_compile=False)
    return model


@pytest.fixture(scope="module")
def fast_run(tmp_path_factory):
    """Its learning rate is 0.1."""
    model, folder = unbuilt(Adam(0.1)), tmp_path_factory.mktemp("fast")
    model.fit(X, X, 4, verbose=0)
    model.save_weights(folder / "a.weights.h5")
    tf.train.Checkpoint(model).write(str(folder / "a"))
    return folder


def set_by_hand(optimizer):
    optimizer.learning_rate = 1e-5
    optimizer.dynamic_scale.assign(8.0)
    optimizer.iterations.assign(0)


def set_a_schedule(optimizer):
    optimizer.learning_rate = keras.optimizers.schedules.ExponentialDecay(1e-5, 1, 1.0)


def scheduler(function):
    return lambda _: [keras.callbacks.LearningRateScheduler(function)]


@pytest.mark.slow
@pytest.mark.xdist_group("pending")
@pytest.mark.parametrize(
    ("change", "form"),
    [
        (set_by_hand, "weights"),
        (set_by_hand, "checkpoint"),
        (set_a_schedule, "weights"),
        (scheduler(lambda epoch: 1e-5), "weights"),
        (scheduler(lambda epoch, rate: rate * 1e-4), "weights"),
    ],
)
@pytest.mark.parametrize("kind", [keras.Sequential, *marks.full([OwnStep])])
def test_what_is_set_between_a_load_and_the_first_step_holds(fast_run, change, form, kind):
    def resumed(is_built):
        model = unbuilt(Adam(1e-5), kind=kind)
        if is_built:
            model.optimizer.build(model.trainable_variables)
        if form == "weights":
            model.load_weights(fast_run / "a.weights.h5")
        else:
            tf.train.Checkpoint(model).read(str(fast_run / "a")).expect_partial()
        assert float(model.optimizer.learning_rate) == pytest.approx(0.1)
        model.fit(X, X, verbose=0, shuffle=False, callbacks=change(model.optimizer))
        assert float(model.optimizer.learning_rate) == pytest.approx(1e-5)
        return tools.values(model.weights + model.optimizer.variables)

    tools.assert_same(resumed(is_built=False), resumed(is_built=True))


@pytest.mark.xdist_group("pending")
def test_a_pending_state_is_saved_with_what_was_set_since(fast_run):
    (model := unbuilt(Adam())).load_weights(fast_run / "a.weights.h5")
    model.optimizer.learning_rate = 0.25
    copy = pickle.loads(pickle.dumps(model.optimizer))
    for optimizer in (model.optimizer, copy):
        optimizer.build(model.trainable_variables)
    assert copy.learning_rate.numpy() == 0.25 and copy.variables[-1].numpy().all()
    tools.assert_same(tools.values(copy.variables), tools.values(model.optimizer.variables))


@pytest.mark.xdist_group("pending")
@pytest.mark.parametrize(("rate", "expected"), [(None, 0.5), (0.25, 0.25), (0.1, 0.1)])
def test_a_pending_state_that_does_not_fit_leaves_only_what_was_set(fast_run, rate, expected):
    (model := unbuilt(Adam(0.5, use_ema=True))).load_weights(fast_run / "a.weights.h5")
    if rate:
        model.optimizer.learning_rate = rate
    with pytest.warns(UserWarning, match="None of it was loaded"):
        model.optimizer.build(model.trainable_variables)
    (fresh := tools.Adaptive(Adam(expected, use_ema=True))).build(model.trainable_variables)
    tools.assert_same(tools.values(model.optimizer.variables), tools.values(fresh.variables))


@pytest.mark.xdist_group("pending")
def test_a_scheduler_does_not_start_from_the_rate_of_a_state_that_does_not_fit(fast_run):
    (model := unbuilt(Adam(1e-5))).load_weights(fast_run / "a.weights.h5")
    model.layers[0].bias.trainable = False
    with pytest.warns(UserWarning, match="None of it was loaded"):
        model.fit(X, X, verbose=0, callbacks=scheduler(lambda epoch, rate: rate / 2)(None))
    assert float(model.optimizer.learning_rate) == pytest.approx(5e-6)


@pytest.mark.newest
def test_each_member_of_a_multi_optimizer_keeps_its_own_pending_rate(tmp_path):
    def multi(*rates):
        members = [Adam(rate) for rate in rates]
        by_name = keras.optimizers.OptimizerMap(members[0], {".*kernel": members[1]})
        return unbuilt(keras.optimizers.MultiOptimizer(by_name), tools.Dynamic), members

    saver, saved = multi(0.5, 0.25)
    saver.fit(X, X, verbose=0)
    saver.save_weights(tmp_path / "a.weights.h5")
    loader, members = multi(1.0, 1.0)
    loader.load_weights(tmp_path / "a.weights.h5")
    assert [float(member.learning_rate) for member in members] == [0.5, 0.25]
    members[1].learning_rate = saved[1].learning_rate = 0.125
    loader.optimizer.build(loader.trainable_variables)
    tools.assert_same(*(tools.values(model.optimizer.variables) for model in (loader, saver)))
