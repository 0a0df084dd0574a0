"""Custom loops in which the tape, not the forward graph, decides what the gradient is."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.zoo import models
from tests.helpers import marks, tools
from tf_mixed.graph import op_types, walk

X = tf.constant(models.normal(32, 8))


def square(y):
    return tf.reduce_mean(tf.square(tf.cast(y, tf.float32)))


def target_before_the_tape(model, scale, unscale):
    target = 2 * model(X)
    with tf.GradientTape() as tape:
        loss = scale(square(model(X) - target))
    return tape.gradient(loss, model.trainable_weights)


def stop_recording(model, scale, unscale):
    with tf.GradientTape() as tape:
        with tape.stop_recording():
            target = 2 * model(X)
        loss = scale(square(model(X) - target))
    return tape.gradient(loss, model.trainable_weights)


def gradient_penalty(model, scale, unscale, scaled_inside=False):
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(X)
            output = (scale if scaled_inside else tf.identity)(square(model(X)))
        slope = inner.gradient(output, [X])
        loss = scale(1e3 * square((unscale(slope, [X]) if scaled_inside else slope)[0]))
    return tape.gradient(loss, model.trainable_weights)


def scaled_gradient_penalty(model, scale, unscale):
    return gradient_penalty(model, scale, unscale, scaled_inside=True)


def adversarial(model, scale, unscale):
    with tf.GradientTape() as tape:
        tape.watch(X)
        loss = scale(square(model(X)))
    (slope,) = unscale(tape.gradient(loss, [X]), [X])
    with tf.GradientTape() as tape:
        loss = scale(square(model(X + 20 * slope)))
    return tape.gradient(loss, model.trainable_weights)


def two_backward_passes(model, scale, unscale):
    with tf.GradientTape(persistent=True) as tape:
        y = model(X)
        losses = [scale(square(y)), scale(square(y - 1))]
    first, second = (tape.gradient(loss, model.trainable_weights) for loss in losses)
    return [a + 0.5 * b for a, b in zip(first, second, strict=True)]


def gradients_of(program, builder, policy, xla=False):
    model = tools.build(builder, policy)[0]
    if policy == "float32":
        return [g.numpy() for g in program(model, tf.identity, lambda g, _: g)]
    optimizer = tools.Adaptive(tools.Recorder(), 1024)

    @tf.function(jit_compile=xla)
    def step():
        gradients = program(model, optimizer.scale_loss, optimizer.unscale_gradients)
        return optimizer.unscale_gradients(gradients, model.trainable_weights)

    return [g.numpy() for g in step()]


def smooth():
    return models.classifier(X.numpy(), lambda x: models.stack(x, 2, "tanh"))


@pytest.mark.parametrize(
    "program",
    [
        target_before_the_tape,
        stop_recording,
        gradient_penalty,
        scaled_gradient_penalty,
        adversarial,
        two_backward_passes,
    ],
)
def test_matches_the_plain_tape(program):
    ours = gradients_of(program, smooth, "mixed_float16")
    assert tools.worst_error(ours, gradients_of(program, smooth, "float32")) < 0.01


def nested(model, scale, unscale):
    with tf.GradientTape() as tape:
        loss = scale(square(tf.function(model)(X)))
    return tape.gradient(loss, model.trainable_weights)


def recomputed(model, scale, unscale):
    with tf.GradientTape() as tape:
        loss = scale(square(keras.remat(model)(X)))
    return tape.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize("program", [nested, recomputed, adversarial])
def test_deep_layers_keep_their_own_scales(program):
    ours = gradients_of(program, models.deep_sigmoid, "mixed_float16")
    assert tools.worst_error(ours, gradients_of(program, models.deep_sigmoid, "float32")) < 0.01


@pytest.mark.parametrize("xla", [False, True])
def test_a_penalty_on_the_slope_of_a_loop(xla):
    """Its backward pass has lists of gradients that cannot be float32."""

    def loop(model, x):
        def body(i, h):
            return i + 1, model.second(h)

        return tf.while_loop(lambda i, _: i < 2, body, (0, model.first(x)), maximum_iterations=2)[1]

    ours = gradients_of(gradient_penalty, models.custom(loop), "mixed_float16", xla)
    exact = gradients_of(gradient_penalty, models.custom(loop), "float32")
    assert tools.worst_error(ours, exact) < 0.01


def test_the_gradient_of_a_watched_input_is_rescued():
    def slope(policy, wrapper):
        model, optimizer = tools.build(models.deep_sigmoid, policy)[0], wrapper(tools.Recorder())

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                tape.watch(X)
                loss = optimizer.scale_loss(square(model(X)))
            return optimizer.unscale_gradients(tape.gradient(loss, [X]), [X])

        return [step()[0].numpy().astype("float64")]

    reference = slope("float32", tools.Dynamic)
    assert tools.worst_error(slope("mixed_float16", tools.Adaptive), reference) < 0.01
    assert tools.worst_error(slope("mixed_float16", tools.Dynamic), reference) == 1


def live_ops(builder, wrapper, policy="mixed_float16"):
    """How many ops of each type a training step runs."""
    model, x, y, settings = tools.build(builder, policy)
    model.compile(wrapper(keras.optimizers.SGD()), **settings)
    return live_in(tf.function(model.train_step).get_concrete_function((x, y)).graph)


def live_in(graph):
    live, pending = set(), [t.op for t in graph.outputs] + list(graph.control_outputs)
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            pending += [t.op for t in op.inputs] + op.control_inputs
    inner = (live_in(body) for op in live for body in walk.bodies(op))
    return sum(inner, collections.Counter(op.type for op in live))


def frozen_backbone():
    def body(x):
        return models.stack(models.stack(x, 3, "gelu", "frozen", trainable=False), 1, "gelu")

    return models.classifier(X.numpy(), body)


def side_effect():
    checked = tf.custom_gradient(lambda x: (x + 0, lambda g: tf.debugging.check_numerics(g, "")))
    return models.custom(lambda m, x: m.second(checked(m.first(x))))()


BUILDERS = models.ORDINARY | models.STRUCTURES
# In these, a tensor or a function is used twice, so a copy of the pass may well double some work.
REUSING = ["transformer", "lstm", "shared", "tied", "cond", "remat"]


@pytest.mark.parametrize(
    "builder",
    [
        frozen_backbone,
        side_effect,
        *marks.others_full([BUILDERS[name] for name in REUSING], BUILDERS.values()),
    ],
)
def test_no_backward_work_is_added_or_done_twice(builder):
    with tools.ignoring("has a side effect"):
        ours, stock = live_ops(builder, tools.Adaptive), live_ops(builder, tools.Stock)
    heavy = [*op_types.PRODUCTS, "TanhGrad", "SigmoidGrad"]
    # Stock's nested function also has the gradient of its input, which nothing reads.
    stock["MatMul"] -= builder is models.STRUCTURES["nested function"]
    assert {kind: ours[kind] for kind in heavy} == {kind: stock[kind] for kind in heavy}
    assert stock["MatMul"] + stock["Einsum"] + stock["BatchMatMulV2"] > 0
    checks = [sum(n for kind, n in ops.items() if "CheckNumerics" in kind) for ops in (ours, stock)]
    assert checks == [builder is side_effect] * 2


def test_a_side_effect_is_named():
    with pytest.warns(UserWarning, match="CheckNumerics.*side effect"):
        live_ops(side_effect, tools.Adaptive)


def test_a_masked_infinity_does_not_flush_the_other_entries():
    weight, optimizer = tf.Variable([0.0, 4.0]), tools.Adaptive(keras.optimizers.SGD(), 1)

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            half = tf.cast(weight, tf.float16)
            kept = tf.where(half > 0, half, tf.zeros_like(half))
            loss = optimizer.scale_loss(tf.reduce_sum(tf.sqrt(tf.cast(kept, tf.float32))))
        return optimizer.unscale_gradients(tape.gradient(loss, [weight]), [weight])

    np.testing.assert_array_equal(gradient()[0], [0, 0.25])


def test_depth_has_no_limit():
    weight, optimizer = tf.Variable(1.0), tools.Adaptive(keras.optimizers.SGD(), 1)

    @tf.function(autograph=False)
    def gradient():
        with tf.GradientTape() as tape:
            value = tf.cast(weight, tf.float16)
            for i in range(1100):  # deeper than Python's recursion limit
                value = value * (0.5 if i < 60 else -1.0)
            loss = optimizer.scale_loss(value)
        return optimizer.unscale_gradients(tape.gradient(loss, [weight]), [weight])

    assert float(gradient()[0]) == 2.0**-60


def stepper(optimizer, weight, loss_of):
    @tf.function(autograph=False)
    def step(*arguments):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(loss_of(tf.cast(weight, tf.float16), *arguments))
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    return step


@pytest.mark.parametrize("mask", [tf.nn.relu, lambda x: tf.where(x > 0, x, tf.zeros_like(x))])
def test_a_huge_entry_that_a_mask_drops_does_not_flush_the_others(mask):
    def loss(half):
        return tf.reduce_sum(tf.math.log(tf.cast(mask(half), tf.float32) + 1e-12))

    recorder = tools.Recorder()
    stepper(tools.Adaptive(recorder), tf.Variable([-1.0, 4.0]), loss)()
    np.testing.assert_array_equal(recorder.gradients()[0], [0, 0.25])


@pytest.mark.parametrize(
    ("divide", "skipped"),
    [(tf.divide, 0), (lambda x, divisor: tf.matmul([[x]], [[1 / divisor]])[0, 0], 1)],
)
def test_an_overflow_that_a_clip_would_hide_skips_the_step(divide, skipped):
    """Only a product can overflow. A division runs in float32."""
    clip = tf.custom_gradient(lambda x: (x + 0, lambda g: tf.clip_by_value(g, -1e3, 1e3)))

    def loss(half, divisor):
        quotient = divide(clip(half), tf.cast(divisor, tf.float16))
        return divisor * 1e-2 * tf.cast(quotient, tf.float32)

    recorder = tools.Recorder()
    optimizer = tools.Adaptive(recorder, 1024)
    step = stepper(optimizer, tf.Variable(1.0), loss)
    for divisor in [1.0] * 3 + [2e-5] * 4:
        step(tf.constant(divisor))
        assert recorder.gradients()[0] == pytest.approx(0.01, rel=0.01)
    assert optimizer.skipped_steps.numpy() == skipped


def test_an_infinity_that_no_scale_causes_may_still_be_cleaned_away():
    clean = tf.custom_gradient(lambda x: (x + 0, lambda g: tf.where(tf.math.is_finite(g), g, 0)))
    recorder = tools.Recorder()
    optimizer = tools.Adaptive(recorder, 1024)
    step = stepper(optimizer, tf.Variable([0.0, 4.0]), lambda x: tf.reduce_sum(tf.sqrt(clean(x))))
    for _ in range(20):
        step()
    np.testing.assert_array_equal(recorder.gradients()[0], [0, 0.25])
    assert optimizer.skipped_steps.numpy() <= 4


@pytest.mark.parametrize("wrapper", [tools.Adaptive, tools.Dynamic])
def test_a_loss_that_overflows_while_its_gradient_fits_still_trains(wrapper):
    optimizer = wrapper(tools.Recorder())
    step = stepper(optimizer, tf.Variable(0.0), lambda half: tf.square(half - 300))
    for _ in range(30):
        step()
    assert optimizer.iterations.numpy() >= 20 and optimizer.gradients()[0] == -600


def test_a_penalty_whose_inner_gradient_overflows_lowers_the_scale():
    weight, optimizer = tf.Variable(16.0), tools.Dynamic(tools.Recorder())

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                output = optimizer.scale_loss(tf.cast(weight, tf.float16) * x)
            (slope,) = optimizer.unscale_gradients(inner.gradient(output, [x]), [x])
            loss = optimizer.scale_loss(1e-3 * slope * slope)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    for _ in range(20):
        step(tf.constant(1.0, tf.float16))
    assert optimizer.skipped_steps.numpy() == 4


def test_float8_layers_get_stock_s_gradients():
    def builder():
        model, *rest = models.mlp()
        model.quantize("float8")
        return model, *rest

    with tools.ignoring("does not have a `quantize`"):
        ours, stock = (tools.fitted_gradients(builder, w, 4) for w in (tools.Adaptive, tools.Stock))
    pairs = [(a, b) for a, b in zip(ours, stock, strict=True) if b.any()]
    assert tools.worst_error(*zip(*pairs, strict=True)) < 0.01
