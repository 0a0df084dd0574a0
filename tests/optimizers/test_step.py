"""What every wrapper must get right, in every mode. Unless said otherwise w = 1 and lr = 0.1."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam
from pytest import approx

from benchmarks.zoo import models
from tests.helpers import tools
from tests.helpers.tools import Toy

NAN, INF = np.nan, np.inf
MOVING = [tools.Adaptive, tools.Dynamic]


def test_a_long_run_of_nans_leaves_the_scale_usable(wrapper, mode):
    toy = Toy(wrapper(SGD(0.01)), mode)
    assert toy.step(*[NAN] * (30 if mode == "eager" else 300)) == 1
    assert toy.optimizer.last_step_skipped and toy.optimizer.consecutive_skips.numpy() >= 30
    assert toy.step(*[1] * 10) == approx(0.9)
    assert toy.optimizer.dynamic_scale.numpy() == 2**15
    assert not toy.optimizer.last_step_skipped and toy.optimizer.skipped_steps.numpy() >= 30


def test_float16_layers_learn_again_after_bad_batches(wrapper, form):
    model, x, y, settings = tools.build(models.mlp)
    hides_nan = tf.Variable(False)  # a variable, so that both cases share one compiled step

    def loss(labels, logits):
        value = settings["loss"](labels, logits)
        return tf.where(hides_nan & tf.math.is_nan(value), 1.0, value)

    model.compile(wrapper(SGD(0.1)), loss=loss, jit_compile=True)
    model.optimizer.build(model.trainable_weights)
    state = [*model.weights, *model.optimizer.variables]
    start = tools.values(state)
    for finite_loss in (False, True):
        for variable, value in zip([hides_nan, *state], [finite_loss, *start], strict=True):
            variable.assign(value)
        with pytest.warns(UserWarning, match="no update: 50 steps"):
            bad = model.fit(np.tile(x * NAN, (50, 1)), np.tile(y, 50), verbose=0).history["loss"]
        assert model.optimizer.skipped_steps.numpy() == 50 and np.isfinite(bad[0]) == finite_loss
        losses = model.fit(x, y, epochs=10, verbose=0).history["loss"]
        assert losses[-1] < 0.95 * losses[0], f"{finite_loss=}"


def test_zero_gradients_do_not_grow_the_scale_without_end(wrapper, mode):
    toy = Toy(wrapper(SGD(0.1), dynamic_growth_steps=1), mode)
    assert toy.step(*[0] * (120 if mode == "eager" else 200), 1) == approx(0.9)


def test_a_gradient_that_overflows_when_unscaled_is_skipped(wrapper, mode):
    variable, optimizer = keras.Variable([1.0]), wrapper(SGD(0.1), 0.25)
    optimizer.scale_loss(1.0)
    with tools.ignoring("There are no per-layer scales"):
        tools.in_mode(mode, lambda g: optimizer.apply([g], [variable]))(tf.constant([3e38]))
    assert variable.numpy() == 1 and optimizer.skipped_steps.numpy() == 1


def test_a_gradient_whose_global_norm_overflows_is_skipped(mode):
    assert Toy(tools.Dynamic(SGD(0.1, global_clipnorm=1)), mode).step(1e25, 5) == approx(0.9)


def test_a_gradient_too_large_for_its_float16_variable_is_skipped(mode):
    assert Toy(tools.Fixed(SGD(0.1), 0.25), mode, "float16").step(1e5) == 1


@pytest.mark.parametrize("moving", MOVING)
def test_a_gradient_that_needs_a_scale_below_one_trains(moving, mode):
    toy = Toy(moving(SGD(1e-6)), mode, "float16")
    toy.optimizer.dynamic_scale.assign(4.0)
    variable = keras.Variable([1.0])

    def step():
        with tf.GradientTape() as tape:
            loss = toy.optimizer.scale_loss(2e5 * tf.cast(tf.cast(variable, "float16"), "float32"))
        toy.optimizer.apply(tape.gradient(loss, [variable]), [variable])

    step = tools.in_mode(mode, step)
    with tools.ignoring("eager"):
        while toy.optimizer.iterations.numpy() == 0 and toy.optimizer.skipped_steps.numpy() < 9:
            step()
    assert variable.numpy() == approx(0.8, abs=1e-3)


def test_scales_and_weights_follow_stock_through_isolated_overflows(mode):
    stock, *toys = (Toy(w(Adam(0.1), 1024.0, 3), mode) for w in (tools.Stock, *MOVING))
    for gradient in (1, 2, INF, 3, 1, 2, -1, 3e38, 2, NAN, 1, 1, 1, 1):
        expected = stock.step(gradient)
        for ours in toys:
            assert ours.step(gradient) == approx(expected, rel=1e-5), ours.optimizer.name
            assert ours.optimizer.dynamic_scale.numpy() == stock.optimizer.dynamic_scale.numpy()
            assert ours.optimizer.step_counter.numpy() == stock.optimizer.step_counter.numpy()


def test_a_skip_changes_no_state(wrapper, mode):
    inner = keras.optimizers.AdamW(0.1, use_ema=True, gradient_accumulation_steps=2)
    toy = Toy(wrapper(inner), mode)
    assert toy.step(1, 2, 3) < 1
    before = tools.values([toy.variable, *inner.variables])
    toy.step(INF)
    tools.assert_same(tools.values([toy.variable, *inner.variables]), before)


@pytest.mark.filterwarnings("ignore:A whole epoch had no update")
def test_a_fit_whose_steps_are_all_skipped_keeps_the_weights_under_ema(wrapper, form):
    model, x, y, settings = tools.build(models.mlp)
    before = model.get_weights()
    model.compile(wrapper(SGD(use_ema=True)), **settings)
    model.fit(x * NAN, y, verbose=0)
    tools.assert_same(model.get_weights(), before)
    model.fit(x * NAN, y, verbose=0, callbacks=[keras.callbacks.SwapEMAWeights(True)])
    tools.assert_same(model.get_weights(), before)


def test_accumulation_with_an_overflow_and_a_change_of_scale_in_the_window(wrapper, mode):
    toy = Toy(wrapper(SGD(0.1, gradient_accumulation_steps=3), dynamic_growth_steps=1), mode)
    assert toy.step(1, INF, 2) == 1
    assert toy.step(6) == approx(0.7)


@pytest.mark.parametrize(
    ("clip", "mode"),
    [
        ("clipnorm", "eager"),
        ("clipvalue", "graph-loop"),
        ("global_clipnorm", "graph-selection"),
        ("clipnorm", "xla-loop"),
        ("global_clipnorm", "xla-selection"),
    ],
    indirect=["mode"],
)
def test_clipping_sees_true_gradients(clip, mode):
    toy = Toy(tools.Adaptive(SGD(0.1, loss_scale_factor=8.0, **{clip: 2.0})), mode)
    assert [toy.step(1), toy.step(5)] == approx([0.9, 0.7])


def test_schedules_count_applied_steps_and_constraints_hold(wrapper, mode):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.1, 5.0])
    toy = Toy(wrapper(SGD(schedule)), mode)
    toy.variable.constraint = keras.constraints.NonNeg()
    assert [toy.step(1, NAN, 1), toy.step(1)] == approx([0.8, 0])


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_variables_of_other_formats(dtype, wrapper, mode):
    assert Toy(wrapper(SGD(0.25)), mode, dtype).step(1, NAN, 1) == 0.5


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])  # it applies nothing
def test_the_loss_is_scaled_in_float32_before_build(wrapper, mode):
    scale_loss = tools.in_mode(mode, wrapper(SGD(), 65536.0).scale_loss)
    assert float(scale_loss(tf.constant(0.25, tf.float16))) == 16384


# In a plain graph, sparse gradients take a conditional on every machine.
@pytest.mark.parametrize(
    ("wrapper", "mode"),
    [
        ("fixed", "eager"),
        ("adaptive", "graph"),
        ("dynamic", "graph"),
        ("dynamic", "xla-loop"),
        ("adaptive", "xla-selection"),
    ],
    indirect=True,
)
def test_sparse_missing_and_overwriting_gradients(wrapper, mode):
    class SparseOnly(SGD):
        def update_step(self, gradient, variable, learning_rate):
            assert isinstance(gradient, tf.IndexedSlices)
            super().update_step(gradient, variable, learning_rate)

    table, unused, amax = (
        keras.Variable(np.ones((3, 1), "float32")),
        *map(keras.Variable, [1.0] * 2),
    )
    amax.overwrite_with_gradient = True
    optimizer = wrapper(SparseOnly(0.1))

    def step(factor):
        with tf.GradientTape() as tape:
            rows = tf.cast(tf.gather(table, [0, 0, 2]), tf.float16)
            loss = optimizer.scale_loss(factor * tf.cast(tf.reduce_sum(rows), tf.float32))
        gradients = [*tape.gradient(loss, [table, unused]), tf.constant(7.0)]
        optimizer.apply(gradients, [table, unused, amax])

    step = tools.in_mode(mode, step)
    with tools.ignoring("eager|Gradients do not exist"):
        step(tf.constant(1.0))
        step(tf.constant(NAN))
    assert table.numpy().ravel() == approx([0.8, 1, 0.9])
    assert (unused.numpy(), amax.numpy()) == (1, 7)


def test_one_backward_pass_applied_in_parts_across_a_change_of_scale(mode):
    variables = [keras.Variable(1.0), keras.Variable(1.0)]
    optimizer = tools.Dynamic(SGD(0.1), dynamic_growth_steps=1)
    optimizer.build(variables)

    def step():
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(variables[0] + variables[1])
        for pair in zip(tape.gradient(loss, variables), variables, strict=True):
            optimizer.apply_gradients([pair])

    tools.in_mode(mode, step)()
    assert tools.values(variables) == approx([0.9, 0.9])


@pytest.mark.full
def test_modes_and_steps_per_execution_agree(wrapper, form):
    def movement(**how):
        model, x, y, settings = tools.build(lambda: models.deep_sigmoid(1))
        before = model.get_weights()
        model.compile(wrapper(SGD(0.1, momentum=0.9)), **settings, **how)
        with tools.ignoring("eager"):
            model.fit(x, y, batch_size=6, shuffle=False, verbose=0)
        assert model.optimizer.iterations.numpy() == 6
        return [new - old for new, old in zip(model.get_weights(), before, strict=True)]

    eager = movement(run_eagerly=True)
    for how in ({"jit_compile": True}, {"steps_per_execution": 4}):
        assert tools.worst_error(movement(**how), eager) < 0.01
