"""The form that the guarded update takes outside XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from pytest import approx

from tests.helpers import marks, tools
from tf_mixed import finite
from tf_mixed.graph import walk
from tf_mixed.optimizers import update
from tf_mixed.optimizers.per_layer.backward import trace

BUILT_IN = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Nadam RMSprop SGD".split()


def compiled_ops(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph
    calls = [op for op in walk.nested_ops(graph.get_operations()) if trace.must_compile(op)]
    return walk.nested_ops(calls)


def updates_under_xla(toy):
    ops = compiled_ops(toy._step, tf.constant(1.0))
    # The scaler, which is compiled on its own, only assigns.
    return any(op.type in ("AssignAddVariableOp", "AssignSubVariableOp") for op in ops)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        # The selection is a GPU's form. Lamb and Adafactor reduce, and Nadam keeps a scalar.
        *marks.others_full(
            [(name, "selection") for name in "AdamW SGD RMSprop Lamb Adafactor Nadam".split()],
            [(name, "selection") for name in BUILT_IN],
        ),
        ("Adam", "loop"),
        *marks.full((name, "loop") for name in ("Adafactor", "Lamb", "RMSprop")),
    ],
    indirect=["form"],
)
def test_keras_optimizers_are_compiled_and_match_their_bare_selves(name, form):
    def inner():
        schedule = keras.optimizers.schedules.CosineDecay(
            0.1, 10, warmup_target=0.2, warmup_steps=1
        )
        return getattr(keras.optimizers, name)(schedule, weight_decay=0.1, clipnorm=3.0)

    ours, bare = tools.Toy(tools.Adaptive(inner())), tools.Toy(inner(), "eager")
    assert ours.step(1, np.inf, 5, -2) == approx(bare.step(1, 5, -2), rel=1e-4)
    assert updates_under_xla(ours)


def test_an_inner_optimizer_that_xla_cannot_compile(wrapper, form):
    class InPython(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            doubled = tf.numpy_function(lambda g: 2 * g, [gradient], tf.float32)
            super().update_step(tf.reshape(doubled, variable.shape), variable, learning_rate)

    toy = tools.Toy(wrapper(InPython(0.1)))
    assert toy.step(1, np.nan, 1) == approx(0.6)
    assert not updates_under_xla(toy)


@pytest.mark.parametrize(("entries", "is_compiled"), [(2, False), (2**18, True)])
def test_a_cpu_compiles_the_update_only_where_that_pays_off(entries, is_compiled):
    variables = [keras.Variable(np.ones(entries, "float32")) for _ in range(5)]
    optimizer = tools.Dynamic(keras.optimizers.SGD(0.5))
    step = tf.function(lambda g: optimizer.apply_unscaled([tf.fill([entries], g)] * 5, variables))
    for gradient in (np.inf, 1.0):
        step(tf.constant(gradient))
    assert np.unique(tools.values(variables)) == [0.5]
    assert bool(compiled_ops(step, tf.constant(1.0))) == is_compiled


def test_variables_on_two_devices(wrapper):
    variables = []
    for device in ("CPU:0", "CPU:1"):
        with tf.device(device):
            variables.append(keras.Variable(1.0))
    optimizer = wrapper(keras.optimizers.SGD(0.1, momentum=0.5))

    @tf.function
    def step(factor):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(variables[0] + factor * variables[1])
        optimizer.apply(tape.gradient(loss, variables), variables)

    for factor in (np.inf, 2.0):
        step(tf.constant(factor))
    assert tools.values(variables) == approx([0.9, 0.8])


def test_sparse_gradients_of_changing_length_stay_out_of_xla(wrapper):
    table, bias = keras.Variable(np.ones((4, 1), "float32")), keras.Variable(1.0)
    optimizer = wrapper(keras.optimizers.SGD(0.1))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(rows):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.gather(table, rows)) + bias)
        optimizer.apply(tape.gradient(loss, [table, bias]), [table, bias])

    for length in (1, 2, 3):
        step(tf.range(length))
    assert table.numpy().ravel() == approx([0.7, 0.8, 0.9, 1])
    compiled = [tensor for op in compiled_ops(step) for tensor in op.outputs]
    assert compiled and all(tensor.shape.is_fully_defined() for tensor in compiled)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_the_form_for_gpus_restores_all_that_a_skipped_update_wrote(monkeypatch, mode):
    class Counting(keras.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            calls.assign_add(1.0)  # a variable that the optimizer does not list
            super().update_step(gradient, variable, learning_rate)

    def run(*gradients):
        inner = Counting(0.1, use_ema=True, gradient_accumulation_steps=2, weight_decay=0.1)
        toy = tools.Toy(tools.Adaptive(inner), mode)
        toy.step(*gradients)
        return tools.values([toy.variable, *inner.variables])

    calls = tf.Variable(0.0)
    expected = run(1, 2, 3, 4)
    monkeypatch.setattr(finite, "on_cpu", lambda: False)
    assert update.run_if_under_xla() is update.by_selection
    for got, value in zip(run(1, np.nan, 2, np.inf, 3, 4), expected, strict=True):
        tools.assert_close(got, value, rtol=1e-6)
    assert calls.numpy() == 4
