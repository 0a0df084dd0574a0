"""A step in stages must give what it gives in one piece, and compile no more often."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from benchmarks.zoo import models
from tests.helpers import tools
from tf_mixed.fit import stages
from tf_mixed.graph import walk
from tf_mixed.optimizers.per_layer.backward import trace


def traced_step(model, x):
    """A trace that returns the loss and the gradients, and a bucket for each of these."""
    buckets = []

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True)))
        gradients = tape.gradient(loss, model.trainable_variables)
        buckets[:] = [[tf.convert_to_tensor(gradient)] for gradient in gradients]
        return {"loss": loss, "nothing": None}, [bucket[0] for bucket in buckets]

    return tf.function(step, jit_compile=True, autograph=False).get_concrete_function(), buckets


def in_stages(model, spec):
    function = tf.function(lambda x: stages.run(*traced_step(model, x), []), autograph=False)
    return function.get_concrete_function(spec)


def programs(function):
    return [op for op in function.graph.get_operations() if trace.must_compile(op)]


class Positive(layers.Layer):
    """Its result has a length that depends on the data."""

    def call(self, x):
        return tf.gather(x, tf.where(x[:, 0] > 0)[:, 0])


def dense(activation="tanh", width=4):
    return layers.Dense(width, activation, use_bias=False)


# Each with the number of stages that it can have.
CASES = {
    "normalized": (lambda: [dense(), layers.BatchNormalization(), layers.Dropout(0.5), dense()], 4),
    "recurrent": (lambda: [dense(), layers.Reshape((2, 2)), layers.SimpleRNN(2), dense()], 5),
    "sized by data": (lambda: [dense(), dense(), Positive(), dense()], 1),
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=pytest.mark.slow) for c in CASES])
def test_results_and_side_effects_are_those_of_one_program(case):
    build, count = CASES[case]
    model = keras.Sequential([keras.Input((3,)), *build()])
    start, spec = tools.values(model.variables), tf.TensorSpec([None, 3])
    whole = tf.function(lambda x: traced_step(model, x)[0](), jit_compile=True, autograph=False)
    outcomes = []
    for function in (whole, split := in_stages(model, spec)):
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
        results = [function(tf.constant(models.normal(rows, 3))) for rows in (6, 6, 9)]
        assert results[0][0].pop("nothing") is None
        outcomes.append([*tf.nest.flatten(results), *tools.values(model.variables)])
    for expected, ours in zip(*outcomes, strict=True):
        if expected is not None:
            tools.assert_close(ours, expected, rtol=1e-4, atol=1e-6)
    assert len(programs(split)) == count


def test_no_length_that_the_data_decides_passes_between_programs():
    model = keras.Sequential([keras.Input((3,)), dense(), Positive(), dense(), dense()])
    first, *later = programs(in_stages(model, tf.TensorSpec([16, 3])))
    assert all(tensor.shape.is_fully_defined() for op in later for tensor in op.inputs)
    assert later and "Where" in {op.type for op in walk.nested_ops([first])}


def test_only_a_product_s_result_is_kept_for_its_activation():
    block = [dense(None, 64), layers.LayerNormalization(center=False, scale=False)]
    stack = [*block, layers.Activation("gelu"), dense(None, 2)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    first, second = programs(in_stages(model, tf.TensorSpec([32, 3])))
    passed = [tensor for tensor in second.inputs if tensor.op is first]
    assert sum(tensor.shape == (32, 64) for tensor in passed) == 1
