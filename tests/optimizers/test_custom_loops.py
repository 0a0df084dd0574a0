import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD
from pytest import approx

from benchmarks.zoo import models
from tests.helpers import tools

pytestmark = pytest.mark.filterwarnings("ignore:.*the step runs eagerly")


def backward(optimizer, variable, gradient):
    with tf.GradientTape() as tape:
        loss = gradient * tf.cast(tf.cast(variable, tf.float16), tf.float32)
        loss = optimizer.scale_loss(loss)
    return tape.gradient(loss, [variable])


def test_clipping_by_hand_and_an_average_that_ignores_skips(wrapper, mode):
    optimizer, weight, average = wrapper(SGD(0.1), 64), keras.Variable(1.0), tf.Variable(1.0)

    def step(gradient):
        true = optimizer.unscale_gradients(backward(optimizer, weight, gradient), [weight])
        optimizer.apply_unscaled(tf.clip_by_global_norm(true, 2.0)[0], [weight])
        average.assign(tf.where(optimizer.last_step_skipped, average, (average + weight) / 2))
        return true[0]

    step = tools.in_mode(mode, step)
    assert float(step(tf.constant(5.0))) == 5
    step(tf.constant(np.inf))
    assert (weight.numpy(), average.numpy()) == approx((0.8, 0.9))


def test_unscaling_twice_is_refused_but_inspecting_is_not(wrapper, mode):
    optimizer, weight = wrapper(SGD(0.1), 64), keras.Variable(1.0)

    def step(finish):
        scaled = backward(optimizer, weight, 1.0)
        finish(scaled, optimizer.unscale_gradients(scaled, [weight]))

    for mistake in (
        lambda scaled, true: optimizer.apply([true[0] / 2], [weight]),
        lambda scaled, true: optimizer.unscale_gradients(true),
    ):
        with pytest.raises(ValueError, match="apply_unscaled"):
            tools.in_mode(mode, step)(mistake)
    tools.in_mode(mode, step)(lambda scaled, true: optimizer.apply(scaled, [weight]))
    assert weight.numpy() == approx(0.9)


def test_two_optimizers_skip_independently(wrapper, mode):
    pairs = [(wrapper(SGD(0.1), 64), keras.Variable(1.0)) for _ in range(2)]

    def step(gradients):
        scaled = [backward(o, w, gradients[i]) for i, (o, w) in enumerate(pairs)]
        for (optimizer, weight), gradient in zip(pairs, scaled, strict=True):
            optimizer.apply(gradient, [weight])

    tools.in_mode(mode, step)(tf.constant([np.inf, 1.0]))
    assert [weight.numpy() for _, weight in pairs] == approx([1, 0.9])
    assert [optimizer.skipped_steps.numpy() for optimizer, _ in pairs] == [1, 0]


def test_micro_batches_in_a_function_of_their_own_keep_per_layer_scales(form):
    def builder():
        return models.deep_sigmoid(12)

    model, x, y, settings = tools.build(builder)
    weights, recorder = model.trainable_weights, tools.Recorder()
    optimizer = tools.Adaptive(recorder, initial_scale=1)
    optimizer.build(weights)

    @tf.function
    def micro_batch(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(settings["loss"](y, model(x)) / 2)
        return optimizer.unscale_gradients(tape.gradient(loss, weights))

    apply = tf.function(optimizer.apply_unscaled)
    for first in (x[:16] * np.nan, x[:16]):
        parts = zip(micro_batch(first, y[:16]), micro_batch(x[16:], y[16:]), strict=True)
        apply([a + b for a, b in parts])
    assert optimizer.skipped_steps.numpy() == 1
    assert optimizer.layer_scales["dense_0"] > 1e4 * optimizer.layer_scales["head"]
    assert tools.worst_error(recorder.gradients(), tools.fitted_gradients(builder)) < 0.01


def test_gradients_from_another_function_get_a_warning_and_the_outer_scale(form):
    optimizer, weight = tools.Adaptive(SGD(0.1), 64), keras.Variable(1.0)
    scaled = tf.function(lambda: backward(optimizer, weight, 1.0))()
    with pytest.warns(UserWarning, match="computed in another function"):
        tf.function(lambda gradients: optimizer.apply(gradients, [weight]))(scaled)
    assert weight.numpy() == approx(0.9)


def test_unscaling_an_input_s_gradient_leaves_the_weights_to_apply(wrapper):
    optimizer, weight, x = wrapper(SGD(0.1)), keras.Variable(1.0), tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = optimizer.scale_loss(weight * x)
    slope, gradient = tape.gradient(loss, [x, weight])
    assert optimizer.unscale_gradients([slope], [x]) == [1]
    optimizer.apply([gradient], [weight])
    assert weight.numpy() == approx(0.9)


@pytest.mark.parametrize(("first_use", "traces"), [("", 1), ("unscale", 2), ("variables", 2)])
def test_a_step_is_traced_again_only_if_it_used_the_unbuilt_optimizer(first_use, traces):
    optimizer, weight, calls = tools.Adaptive(SGD(0.1, 0.5), 64), keras.Variable(1.0), []

    @tf.function(autograph=False)
    def step():
        calls.append(len(optimizer.variables) if first_use == "variables" else None)
        scaled = backward(optimizer, weight, 1.0)
        if first_use == "unscale":
            optimizer.unscale_gradients(scaled, [weight])
        optimizer.apply(scaled, [weight])

    step()
    assert (len(calls), weight.numpy()) == (traces, approx(0.9))
    assert calls[-1] in (None, len(optimizer.variables))
