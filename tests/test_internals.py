"""Fails first, and plainly, when a new TensorFlow or Keras moves a private name."""

import keras
import tensorflow as tf

from tf_mixed import internals


def test_xla_context():
    def probe():
        return tf.constant(internals.in_xla())

    assert not probe() and not tf.function(probe)() and tf.function(probe, jit_compile=True)()


def test_recording():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        assert not internals.is_recorded([x])
        tape.watch(x)
        assert internals.is_recorded([x])


def test_calls_and_copies():
    @tf.function
    def outer(x):
        call = tf.function(tf.sin, jit_compile=True)(x).op
        assert internals.must_compile(call) and not internals.is_stateful(call)
        assert internals.is_stateful(tf.print(x))
        assert "Sin" in [op.type for op in internals.called_graphs(call)["f"][0].get_operations()]
        return internals.copy_op(call, [x - x], []).outputs[0]

    assert float(outer(tf.constant(1.0))) == 0


def test_optimizer_internals():
    variables = [keras.Variable(1.0), keras.Variable(2.0)]
    optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
    optimizer.apply([tf.constant(0.0)] * 2, variables)
    assert internals.known_variables(optimizer)[1] is variables[1]
    assert internals.variable_index(optimizer, variables[1]) == 1
    assert internals.variable_index(optimizer, keras.Variable(0.0)) is None
    assert internals.raw_iterations(optimizer).numpy() == 1
    assert [average.numpy() for _, average in internals.moving_averages(optimizer)] == [1, 2]
