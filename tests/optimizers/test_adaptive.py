import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from benchmarks.zoo import models
from tests.helpers import marks, tools
from tests.helpers.tools import Adaptive, Stock, fitted_gradients, flushed_share, worst_error
from tf_mixed.optimizers.base import step_of

reference = functools.cache(fitted_gradients)


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        ("sigmoid", [False]),
        ("small loss", [True]),
        *marks.full([("sigmoid", [True]), ("small loss", [False])]),
        *marks.full([("frozen middle", [False, True])]),
    ],
)
def test_wide_range_gradients_match_float32_where_stock_fails(name, modes):
    builder = models.WIDE_RANGE[name]
    stock = fitted_gradients(builder, Stock)
    assert worst_error(stock, reference(builder)) > 0.1
    assert flushed_share(stock, reference(builder)) > 0.01
    for xla in modes:
        ours = fitted_gradients(builder, Adaptive, jit_compile=xla)
        assert worst_error(ours, reference(builder)) < 0.01
        assert flushed_share(ours, reference(builder)) < 1e-4


LARGE = ["unet", "resnet", "transformer", "lstm"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [*(n for n in (*models.ORDINARY, *models.STRUCTURES) if n not in LARGE), *marks.full(LARGE)],
)
def test_ordinary_gradients_are_no_worse_than_stock(name):
    builder = {**models.ORDINARY, **models.STRUCTURES}[name]
    xla = name in ("resnet", "transformer", "lstm", "cond")
    made = []

    def ours(inner):
        made.append(Adaptive(inner))
        return made[0]

    errors = [
        worst_error(fitted_gradients(builder, wrap, jit_compile=xla), reference(builder))
        for wrap in (ours, Stock)
    ]
    assert errors[0] < min(1.2 * errors[1], 0.1)  # the two round in different places
    assert made[0].skipped_steps.numpy() == 0 and step_of(made[0]).scaler.fallback_ops == ()


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_other_formats_pass_through(policy):
    bare = fitted_gradients(models.mlp, lambda inner: inner, policy=policy)
    tools.assert_same(fitted_gradients(models.mlp, Adaptive, policy=policy), bare)


def twelve_sigmoids():
    return models.deep_sigmoid(12)


@pytest.mark.parametrize(
    "settings",
    [
        {"refresh_interval": 4},
        {"rule": "approx_range", "refresh_interval": 2, "max_accumulated_factor": 2.0**60},
    ],
)
def test_scales_are_reused_between_refreshes(settings):
    ours = fitted_gradients(twelve_sigmoids, functools.partial(Adaptive, **settings), steps=4)
    assert worst_error(ours, reference(twelve_sigmoids)) < 0.01


def test_a_refresh_happens_on_every_nth_step_only():
    model, x, y, settings = tools.build(models.mlp)
    model.compile(Adaptive(tools.Recorder(), refresh_interval=3), **settings)
    scales = []
    for step in range(7):
        model.train_on_batch(x, y, sample_weight=np.full(32, 16.0**-step))
        scales.append(model.optimizer.layer_scales["head"])
    assert scales[0] == scales[2] < scales[3] == scales[5] < scales[6]


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_layer_without_a_scale_of_its_own_reports_the_outer_one(is_eager):
    body = layers.Dense(4, dtype="mixed_float16", name="body")
    model = keras.Sequential([keras.Input((2,)), body, layers.Dense(1, name="head")])
    optimizer, x = Adaptive(keras.optimizers.SGD(), 64.0, 2), np.ones((4, 2))
    model.compile(optimizer, "mse", run_eagerly=is_eager)
    for factor, outer in ((1, 64), (np.nan, 32), (1, 32), (1, 64)):
        with tools.ignoring("runs eagerly"):
            model.train_on_batch(x, x[:, :1] * factor)
        *_, of_body, of_head = optimizer.layer_scales.values()
        assert of_head == optimizer.dynamic_scale.numpy() == outer
        assert of_body == outer or not is_eager


def huge_loss(recurrent):
    inputs = keras.Input((4, 2))
    hidden = layers.GRU(8)(inputs) if recurrent else layers.Flatten()(inputs)
    outputs = layers.Dense(1, dtype="float32", name="out")(models.stack(hidden, 2, "relu"))
    x = np.abs(models.normal(256, 4, 2))
    return keras.Model(inputs, outputs), x, 5e5 * x.sum((1, 2)), {"loss": "mse"}


@pytest.mark.parametrize("recurrent", [False, *marks.full([True])])
@pytest.mark.slow
def test_few_steps_are_skipped_when_the_loss_starts_near_1e13(recurrent):
    def skipped(wrapper):
        model, x, y, settings = tools.build(lambda: huge_loss(recurrent))
        optimizer = wrapper(keras.optimizers.Adam(3e-3))
        model.compile(optimizer, **settings, jit_compile=True, steps_per_execution=40)
        data = tf.data.Dataset.from_tensor_slices((x, y)).batch(64, True).repeat(100)
        assert model.fit(data, verbose=0, shuffle=False).history["loss"][0] > 1e12
        return 400 - int(optimizer.iterations.numpy())

    assert skipped(Adaptive) <= 4 < skipped(Stock)


class Towers(keras.Model):
    def __init__(self):
        super().__init__()
        self.stacks = [[layers.Dense(4, name=f"{side}{i}") for i in range(2)] for side in "ab"]
        self.stacks[0][0].kernel_initializer = keras.initializers.Constant(1e-5)

    def call(self, inputs):
        (a0, a1), (b0, b1) = self.stacks
        return a1(a0(inputs[0])), b1(b0(inputs[1]))


@pytest.mark.parametrize("xla", [False, True])
def test_an_overflow_lowers_only_the_layer_where_it_began(xla):
    keras.mixed_precision.set_global_policy("mixed_float16")
    model, x, y = Towers(), np.ones((64, 1), "float32"), (np.full((64, 4), 9.0),) * 2
    optimizer = Adaptive(tools.Recorder())
    model.compile(optimizer, loss=["mae", "mae"], jit_compile=xla)

    def changes(*inputs):
        before, skipped = optimizer.layer_scales, optimizer.skipped_steps.numpy()
        model.train_on_batch(inputs, y)
        assert optimizer.skipped_steps.numpy() == skipped + 1
        after = optimizer.layer_scales
        return {
            name[-2:]: after[name] / before[name] for name in after if after[name] != before[name]
        }

    for _ in range(3):
        model.train_on_batch((x, x), y)
    assert changes(x, x * np.nan) == {}
    assert optimizer.dynamic_scale.numpy() == 2**14
    model.reset_metrics()
    (layer, factor), *others = changes(x * 3e4, x).items()
    assert layer == "a0" and factor < 1 and not others
    model.train_on_batch((x * 3e4, x), y)
    assert optimizer.skipped_steps.numpy() == 2


def test_an_overflow_that_flows_on_lowers_no_layer_below_it():
    def body(x):
        x = models.stack(x, 3, "tanh") * 1e-4
        return layers.Dense(16, name="steep", kernel_initializer=keras.initializers.Constant(6e3))(
            x
        )

    model, x, y, settings = tools.build(lambda: models.classifier(models.normal(32, 8), body))
    kernel = model.get_layer("steep").kernel
    steep = kernel.numpy()
    kernel.assign(steep * 1e-4)
    model.compile(Adaptive(tools.Recorder()), **settings, jit_compile=True)
    for _ in range(3):
        model.train_on_batch(x, y)
    before = model.optimizer.layer_scales
    kernel.assign(steep)
    model.train_on_batch(x, y)
    after = model.optimizer.layer_scales
    assert [name for name in after if after[name] != before[name]] == ["steep"]


def test_eager_execution_uses_the_outer_scale_and_warns_once():
    with pytest.warns(UserWarning, match="the step runs eagerly") as caught:
        ours = fitted_gradients(models.mlp, Adaptive, run_eagerly=True)
    assert len([w for w in caught if "eager" in str(w.message)]) == 1
    tools.assert_same(ours, fitted_gradients(models.mlp, Stock, run_eagerly=True))


def test_apply_inside_a_conditional_keeps_per_layer_scales():
    model, x, y, settings = tools.build(twelve_sigmoids)
    recorder = tools.Recorder()
    optimizer = Adaptive(recorder, initial_scale=1)

    @tf.function
    def step(wanted):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(settings["loss"](y, model(x)))
        gradients = tape.gradient(loss, model.trainable_weights)
        if wanted:
            optimizer.apply(gradients, model.trainable_weights)

    step(tf.constant(True))
    assert worst_error(recorder.gradients(), reference(twelve_sigmoids)) < 0.01


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rule": "best"}, "rule"),
        ({"refresh_interval": 0}, "refresh_interval"),
        ({"underflow_threshold": 0.1}, "approx_range"),
        ({"rule": "approx_range", "underflow_threshold": 1}, "underflow_threshold"),
        ({"rule": "approx_range", "max_layer_factor": -1}, "max_layer_factor"),
    ],
)
def test_bad_settings_are_named(settings, named):
    with pytest.raises(ValueError, match=named):
        Adaptive(keras.optimizers.SGD(), **settings)
