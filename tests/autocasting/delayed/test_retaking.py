"""In `fit`, a delayed scale that is stale costs a second attempt, and never a wrong value."""

import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import marks, tools
from tests.helpers.cases import Custom
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.optimizers.base import scale_history_of

X, Y = models.normal(8, 6, 16), models.normal(8, 4)
ONE_OUTLIER = np.float32([1e6] + [1] * 7)[:, None, None]
SHARED = pytest.mark.xdist_group("retaking")


def with_state():
    """A step of it draws random numbers, and writes statistics."""
    return [
        layers.Dense(16, use_bias=False),
        layers.Dropout(0.25, seed=1),
        layers.BatchNormalization(momentum=0.5, epsilon=1e-30),
        layers.Dense(16, "tanh"),
    ]


class Twins:
    """One model in float32, and one under `autocast`. By default their weights do not move."""

    def __init__(self, parts=with_state, inner=tools.Recorder, wrap=tools.Adaptive, **how):
        def compiled(convert, wrap):
            keras.utils.set_random_seed(0)
            ends = (layers.GlobalAveragePooling1D(), layers.Dense(4))
            model = convert(keras.Sequential([keras.Input(X.shape[1:]), *parts(), *ends]))
            model.compile(wrap(inner()), **{"loss": "mse", "metrics": ["mae"], **how})
            return model

        self.exact = compiled(lambda model: model, lambda optimizer: optimizer)
        self.model = compiled(functools.partial(tf_mixed.autocast, check=False), wrap)
        self.optimizer = self.model.optimizer

    def step(self, x=X, y=Y, **arguments):
        """Asserts that a step is float32's, and returns whether it was retaken."""
        before, logs = self.optimizer.retaken_steps, []
        for model in (self.exact, self.model):
            model.reset_metrics()
            logs.append(model.train_on_batch(x, y, **arguments))
        tools.assert_close(logs[1], logs[0], rtol=0.005)
        found = self.optimizer.inner_optimizer.gradients()
        error, is_retaken = (
            tools.worst_error(found, self.exact.optimizer.gradients()),
            self.optimizer.retaken_steps > before,
        )
        assert error < 0.01 and (error > 0 or is_retaken)
        self.assert_same_state()
        return is_retaken

    def assert_same_state(self):
        found, exact = ([*m.variables, m.optimizer.iterations] for m in (self.model, self.exact))
        assert tools.worst_error(tools.values(found), tools.values(exact)) < 0.005

    def forget(self):
        """Retakes that come in quick succession would have the products measured."""
        ScaleHistory.of(self.optimizer).retakes.assign([0, 0, 0])

    def measured(self):
        return np.flatnonzero(ScaleHistory.of(self.optimizer).divisors.numpy()[-1]).tolist()


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.slow)])
def shared_twins(request):
    keras.mixed_precision.set_global_policy("float32")  # `fresh_keras` comes only later
    return Twins(jit_compile=request.param)


@pytest.fixture
def twins(shared_twins):
    shared_twins.step()
    shared_twins.forget()
    assert not shared_twins.step() and not shared_twins.measured()
    return shared_twins


@SHARED
@pytest.mark.parametrize("factor", [1e6, 1e-6, 1e12, 1e-12])
def test_inputs_that_jump(twins, factor):
    assert twins.step(X * np.float32(factor))
    assert not twins.step(X * np.float32(factor * 1.5))
    assert twins.step()


@SHARED
def test_the_control_a_stale_scale_would_be_wrong(twins, monkeypatch):
    """Only the first attempt is made, and its logs are those of the unsound step."""
    monkeypatch.setattr(twins.model.train_function, "_read", lambda status: False)
    state = [*twins.model.variables, *twins.optimizer.variables]
    before = tools.values(state)
    loss, _ = twins.model.train_on_batch(X * np.float32(1e6), Y)
    assert not np.isfinite(loss)
    tools.assert_same(tools.values(state), before)


@SHARED
def test_gradients_that_jump_and_fall(twins):
    assert twins.step(y=Y * np.float32(2.0**30)) and twins.step()


@SHARED
@pytest.mark.slow
def test_one_outlying_example_runs_in_float32_and_is_forgotten(twins):
    assert twins.step(X * ONE_OUTLIER * ONE_OUTLIER)
    assert not twins.step() and not twins.measured()
    twins.forget()
    twins.step(X * ONE_OUTLIER)
    twins.forget()
    twins.step(y=Y * ONE_OUTLIER[:, 0])


@SHARED
def test_a_batch_of_nans_is_skipped_and_leaves_the_scales_usable(twins):
    skipped, state = int(twins.optimizer.skipped_steps.numpy()), twins.model.variables
    before = tools.values(state)
    twins.model.train_on_batch(X, Y * np.float32(np.nan))
    assert twins.optimizer.skipped_steps.numpy() == skipped + 1
    for variable, value in zip(state, before, strict=True):
        variable.assign(value)
    assert not twins.step()


def masked():
    def drop_padding(self, x):
        return tf.where(x[..., :1] > -1e8, self.dense(x), 0.0)

    return [Custom(drop_padding, dense=layers.Dense(16)), layers.Dense(16, "tanh")]


@pytest.mark.parametrize("xla", [pytest.param(True, marks=pytest.mark.slow), *marks.full([False])])
def test_masked_rows_of_minus_1e9_in_every_batch(xla):
    twins, x = Twins(masked, jit_compile=xla), X.copy()
    x[:, 4:] = -1e9
    assert [twins.step(x) for _ in range(3)] == [True, False, False]
    assert 0 in twins.measured()


@pytest.mark.full
def test_a_gradient_whose_large_part_is_dropped_later():
    def parts():
        def first_steps(_, x):
            return tf.concat([x[:, :3], tf.stop_gradient(x[:, 3:])], 1)

        loud_ends = np.float32([1] * 3 + [1e12] * 3)[:, None]
        return [
            *(layers.Dense(16, "tanh"), Custom(first_steps), layers.Dense(16)),
            Custom(lambda _, x: tf.stop_gradient(x) + (x - tf.stop_gradient(x)) * loud_ends),
        ]

    twins = Twins(parts, jit_compile=True)
    for _ in range(3):
        twins.step()


@pytest.mark.full
def test_retakes_that_keep_coming_have_the_products_measured():
    twins = Twins(jit_compile=True)
    retaken = [twins.step(X * np.float32(1e8 ** (i % 2))) for i in range(26)]
    assert sum(retaken[:9]) >= 8 and not any(retaken[-6:]) and twins.measured()


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [layers.Dense(16, "sigmoid") for _ in range(16)],
        lambda: [layers.Dense(16, "tanh"), layers.Dense(16, kernel_initializer="zeros")],
        lambda: [layers.Dense(16, "tanh"), layers.GRU(8, return_sequences=True)],
        lambda: [layers.Conv1D(8, 3), layers.DepthwiseConv1D(3), layers.Conv1DTranspose(8, 2, 2)],
        lambda: [Custom(lambda s, x: x + s.a(x, x), a=layers.MultiHeadAttention(2, 8, use_bias=0))],
    ],
    ids=["deep sigmoid", "zeros", "recurrent", "convolutions", "attention"],
)
@pytest.mark.full
def test_other_models(parts):
    twins = Twins(parts, jit_compile=True)
    twins.step()
    assert not twins.step() and not twins.measured()
    twins.step(y=Y * np.float32(1e7))


def with_a_jump():
    x = np.concatenate([X * np.float32(1e6 if i in (3, 4) else 1 + i / 9) for i in range(7)])
    return x[:-3], np.tile(Y, (7, 1))[:-3]


def fitted(twins, **arguments):
    histories = [
        model.fit(*with_a_jump(), 8, 2, 0, shuffle=False, **given).history
        for model, given in ((twins.exact, {}), (twins.model, arguments))
    ]
    for name in ("loss", "mae"):
        tools.assert_close(histories[1][name], histories[0][name], rtol=0.005)
    twins.assert_same_state()
    assert twins.optimizer.retaken_steps >= 4 and twins.optimizer.skipped_steps.numpy() == 0
    return histories[1]


def sgd(**arguments):
    return lambda: keras.optimizers.SGD(0.05, 0.5, **arguments)


@pytest.mark.slow
def test_several_steps_per_execution_with_both_callbacks():
    twins = Twins(inner=sgd(), jit_compile=True, steps_per_execution=3)
    history = fitted(twins, callbacks=[tf_mixed.OverflowGuard(), tf_mixed.LossScaleMonitor()])
    assert history["retaken_steps"][-1] == twins.optimizer.retaken_steps


@pytest.mark.full
@pytest.mark.parametrize(
    ("inner", "wrap"),
    [(sgd(gradient_accumulation_steps=2), tools.Dynamic), (sgd(use_ema=True), tools.Fixed)],
)
def test_other_optimizers_in_a_plain_graph(inner, wrap):
    fitted(Twins(inner=inner, wrap=wrap, jit_compile=False, steps_per_execution=2))


@pytest.mark.slow
def test_mirrored_replicas_retake_together(mirrored):
    def parts():
        return [layers.Dense(16, use_bias=False), layers.LayerNormalization()]

    with mirrored.scope():
        twins = Twins(parts, sgd())
    fitted(twins)


def test_a_step_that_cannot_be_repeated_is_measured():
    calls = []

    def counted(_, x):
        tf.numpy_function(lambda: calls.append(1), [], [])
        return x

    twins = Twins(lambda: [Custom(counted), *with_state()], jit_compile=False)
    assert not twins.step(X * np.float32(1e9)) and len(calls) == 2  # once for each twin


@pytest.mark.full
def test_a_custom_step_with_two_updates_and_state_of_its_own():
    class Twice(keras.Sequential):
        def train_step(self, data):
            steps.assign_add(1)
            super().train_step(data)
            return super().train_step(data)

    def trained(convert):
        keras.utils.set_random_seed(0)
        model = convert(Twice([keras.Input((6, 16)), *with_state()]))
        model.compile(tools.Dynamic(sgd()()), "mse", jit_compile=True)
        for factor in (1, 1e9, 1):
            model.train_on_batch(X * np.float32(factor), X)
        return model.get_weights()

    steps = tf.Variable(0)
    found = trained(functools.partial(tf_mixed.autocast, check=False))
    assert tools.worst_error(found, trained(lambda model: model)) < 0.005
    assert steps.numpy() == 6


@pytest.mark.parametrize("steps", [pytest.param(4, marks=pytest.mark.slow), *marks.full([1])])
def test_a_batch_in_float32_counts_in_each_output_s_loss_as_any_other(steps):
    def logs(convert):
        keras.utils.set_random_seed(0)
        hidden = layers.Dense(16, "tanh")(inputs := keras.Input((16,)))
        model = convert(keras.Model(inputs, [layers.Dense(4, name=n)(hidden) for n in "ab"]))
        model.compile(keras.optimizers.SGD(0.0), ["mse"] * 2, steps_per_execution=steps)
        x, y = models.normal(45, 16), models.normal(45, 4)
        outlier = 17 if steps > 1 else 44
        x[outlier], y[outlier] = x[outlier] * 1e12, 30
        return model.fit(x, [y, y], 8, shuffle=False, verbose=0).history

    found, exact = logs(functools.partial(tf_mixed.autocast, check=False)), logs(lambda m: m)
    tools.assert_close([found[name] for name in exact], [*exact.values()], rtol=0.005)


@pytest.mark.parametrize(
    "form",
    [pytest.param("keras", marks=pytest.mark.slow), *marks.full(["h5", "pickle", "checkpoint"])],
)
def test_a_run_resumes_exactly(form, tmp_path):
    def new():
        parts = [layers.Dense(16, "tanh"), layers.Dense(16)]
        return Twins(lambda: parts, keras.optimizers.Adam, jit_compile=False).model

    def train(model):
        model.train_on_batch(X * np.float32(1e-5), Y)
        state = [*model.optimizer.variables, *scale_history_of(model.optimizer).values()]
        return tools.values([*model.weights, *state])

    train(model := new())
    if form == "keras":
        model.save(path := tmp_path / "a.keras")
        resumed = keras.saving.load_model(path)
    elif form == "pickle":
        resumed = pickle.loads(pickle.dumps(model))
    elif form == "h5":
        model.save_weights(path := tmp_path / "a.weights.h5")
        (resumed := new()).load_weights(path)
    else:
        path = tf.train.Checkpoint(m=model, o=model.optimizer).write(str(tmp_path / "a"))
        tf.train.Checkpoint(m=(resumed := new()), o=resumed.optimizer).read(path)
    tools.assert_same(train(tf_mixed.autocast(resumed)), train(model))
    assert resumed.optimizer.retaken_steps > 0


@pytest.mark.newest
def test_a_model_saved_in_format_2_opens_whole():
    """Never regenerate these files: they stand for what users have on disk."""
    model = keras.saving.load_model(tools.ROOT / "tests/data/format_2_autocast.keras")
    history = scale_history_of(model.optimizer).values()
    found = tools.values([*model.weights, *model.optimizer.variables, *history])
    tools.assert_same(
        found, list(np.load(tools.ROOT / "tests/data/format_2_autocast.npz").values())
    )
    assert model.optimizer.retaken_steps > 0
