import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW
from pytest import approx

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools
from tests.helpers.tools import Toy


def test_dynamic_starts_with_the_arguments_of_stock():
    def start(cls):
        return [(p.name, p.default) for p in inspect.signature(cls).parameters.values()][:4]

    assert start(tools.Dynamic) == start(tools.Adaptive) == start(tools.Stock)


def test_settings_reach_the_inner_optimizer(wrapper):
    inner = Adam(beta_1=0.5, weight_decay=0.25, gradient_accumulation_steps=2, use_ema=True)
    optimizer = wrapper(inner)
    for name, value in inner.get_config().items():
        assert name in ("name", "learning_rate") or getattr(optimizer, name) == value
    changes = {"clipnorm": 1.0, "beta_2": 0.5, "ema_momentum": 0.5, "learning_rate": 0.5}
    for name, value in changes.items():
        setattr(optimizer, name, value)
    assert changes.items() <= inner.get_config().items()
    with pytest.raises(ValueError, match="FixedLossScaleOptimizer"):
        optimizer.loss_scale_factor = 2.0


def test_methods_and_return_values_are_the_inner_optimizer_s(wrapper, form):
    toy = Toy(wrapper(AdamW(0.1, weight_decay=1.0)), name="bias")
    toy.optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert toy.step(0) == 1
    with tools.ignoring("eager"):
        assert toy.optimizer.apply_gradients([(tf.zeros(1), toy.variable)]).numpy() == 2


def test_calls_can_be_repeated(wrapper, form):
    toy, bare = Toy(wrapper(Adam(0.1))), Toy(Adam(0.1), "eager")
    toy.step(1, np.nan)
    state = tools.values(toy.optimizer.variables)
    toy.optimizer.build([toy.variable])
    toy.optimizer.apply([])
    tools.assert_same(tools.values(toy.optimizer.variables), state)
    assert toy.step(-3) == approx(bare.step(1, -3))
    config = toy.optimizer.get_config()
    for _ in range(2):
        assert type(toy.optimizer).from_config(config).get_config() == config


def test_an_optimizer_that_has_trained_keeps_its_state_when_wrapped(wrapper):
    toy, bare = Toy(Adam(0.1), "eager"), Toy(Adam(0.1), "eager")
    toy.step(1)
    toy.optimizer = wrapper(toy.optimizer)
    assert toy.step(-3) == approx(bare.step(1, -3))


def test_set_weights_restores_all_or_nothing(wrapper):
    source, target = Toy(wrapper(Adam(0.1))), wrapper(Adam())
    source.step(1, np.inf, 2)
    state = tools.values(source.optimizer.variables)
    target.build([source.variable])
    before = tools.values(target.variables)
    for wrong in (state[:-1], [*state[:-1], np.zeros(5)]):
        with pytest.raises(ValueError, match="does not fit"):
            target.set_weights(wrong)
    tools.assert_same(tools.values(target.variables), before)
    target.set_weights(state)
    tools.assert_same(tools.values(target.variables), state)


@pytest.mark.parametrize("bad", [0, -8, np.nan, np.inf, 1e39, None, "8", True])
def test_a_bad_scale_is_named(wrapper, bad):
    with pytest.raises((ValueError, TypeError), match="scale` must be"):
        wrapper(SGD(), bad)


@pytest.mark.parametrize(
    "settings",
    [
        *({"dynamic_growth_steps": bad} for bad in (0, -8, 2.5, None, np.nan, 1e39)),
        *({"growth_factor": bad} for bad in (1, np.inf, 1e39, None)),
        *({"backoff_factor": bad} for bad in (0, 1, 2)),
        *({"hysteresis": 0}, {"min_scale": 2.0**20}, {"max_scale": 1}, {"clipnorm": 1.0}),
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        tf_mixed.DynamicLossScaleOptimizer(SGD(), **settings)


def test_a_bad_inner_optimizer_is_named(wrapper):
    for bad in ("adam", Adam, None):
        with pytest.raises(TypeError, match="inner_optimizer"):
            wrapper(bad)
    for wrapped in (tools.Stock(SGD()), wrapper(SGD())):
        with pytest.raises(ValueError, match="unscaled twice"):
            wrapper(wrapped)


def test_keras_s_wrapper_around_ours_is_refused(wrapper):
    with pytest.raises(ValueError, match="unscaled twice"):
        tools.Stock(wrapper(SGD(0.1)))


def test_a_step_that_never_calls_scale_loss_is_warned_of(wrapper, mode):
    optimizer, variable = wrapper(SGD()), keras.Variable(1.0)
    with pytest.warns(UserWarning, match="`scale_loss` was never called"):
        tools.in_mode(mode, lambda: optimizer.apply([tf.constant(1.0)], [variable]))()


@pytest.mark.parametrize("method", ["get_scaled_loss", "get_unscaled_gradients"])
def test_keras_2_methods_name_their_successor(wrapper, method):
    with pytest.raises(AttributeError, match="scale_loss"):
        getattr(wrapper(SGD()), method)


def test_callbacks_recompiling_and_freezing(wrapper, form):
    model, x, y, settings = tools.build(lambda: models.deep_sigmoid(1))
    model.compile(wrapper(SGD(0.5, use_ema=True)), **settings)
    plateau = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9)
    callbacks = [keras.callbacks.SwapEMAWeights(), plateau]
    model.fit(x, y, validation_data=(x, y), epochs=2, verbose=0, callbacks=callbacks)
    assert model.optimizer.inner_optimizer.learning_rate.numpy() == 0.25

    model.get_layer("dense_0").trainable = False
    before = model.get_weights()
    model.compile(model.optimizer, **settings)
    model.optimizer.use_ema = False
    model.fit(x, y, verbose=0)
    changed = [not np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)]
    assert changed == [False, False, True, True]


@pytest.mark.newest
def test_multi_optimizer(wrapper, mode):
    fast, slow = SGD(0.5), SGD(0.1)
    inner = keras.optimizers.MultiOptimizer(lambda v: fast if v.name == "fast" else slow)
    assert Toy(wrapper(inner), mode, name="fast").step(1, np.nan) == 0.5


@pytest.mark.parametrize("moving", [tools.Adaptive, tools.Dynamic])
def test_a_setting_can_change_until_the_step_is_traced(moving):
    toy = Toy(moving(SGD(), 2.0))
    toy.optimizer.dynamic_growth_steps, toy.optimizer.growth_factor = 1, 8.0
    toy.step(1)
    assert toy.optimizer.dynamic_scale.numpy() == 16
    assert toy.optimizer.get_config()["growth_factor"] == toy.optimizer.growth_factor == 8
