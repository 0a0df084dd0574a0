"""The adapters that recomputation needs still have their effects."""

import keras
import tensorflow as tf
from keras import layers

from tests.helpers import tools
from tf_mixed.autocasting.fusion import duplication
from tf_mixed.compat import keras_layers, tf_graphs, tf_tapes

X = tf.ones((2, 3))


def test_new_ops_get_other_inputs_until_that_stops():
    @tf.function(autograph=False)
    def function(first, second):
        graph = tf_graphs.current_graph()
        tf_graphs.map_inputs_of_new_ops(graph, lambda _, given: [second for _ in given])
        mapped = tf.negative(first)
        tf_graphs.stop_mapping_inputs(graph)
        tf_graphs.when_traced(graph, lambda: seen.append(len(graph.outputs)))
        return mapped, tf.negative(first)

    seen = []
    tools.assert_same(function(X, 2 * X), [-2 * X, -X])
    assert seen == [2]


def test_an_empty_op_outlasts_grappler():
    @tf.function
    def function(x):
        with tf.control_dependencies([tf_graphs.empty_op_after([(y := tf.sin(x)).op])]):
            return tf.cos(y)

    assert "NoOp" in tools.executed_ops(lambda: function(X))


def test_an_eager_call_of_a_function_is_stateful_if_that_is():
    found, functions = [], (lambda: tf.random.normal([]), lambda: X + 1)
    functions = [tf.function(function).get_concrete_function() for function in functions]
    with tf_tapes.after_each_op(lambda name, *_: found.append(name)):
        for function in functions:
            function()
    assert list(map(tf_graphs.is_stateful_type, [*found, "MatMul"])) == [True, False, False]


def test_a_recorded_op_passes_its_gradient_to_a_variable_that_was_read_unseen():
    variable = tf.Variable(X)
    assert not tf_tapes.is_recording()
    with tf.GradientTape() as tape:
        with tf_tapes.not_recorded(), tf_tapes.reads() as reads:
            y = variable * 2
        assert tf_tapes.is_recording()
        handles = list(map(tf_tapes.watched_handle, reads.watched_variables()))
        tf_tapes.record_op("Own", [y], handles, lambda upstream: [5 * upstream])
    tools.assert_same([tape.gradient(y, variable)], [5 * X])


def test_a_tangent_is_found():
    with tf.autodiff.ForwardAccumulator(X, X):
        assert tf_tapes.has_tangent([X]) and not tf_tapes.has_tangent([tf.ones(1)])


def test_the_function_behind_keras_s_remat(monkeypatch):
    module, found = tf.custom_gradient.__globals__, []
    monkeypatch.setitem(module, "_eager_mode_decorator", lambda f, *_: found.append(f))
    keras.remat(tf.sin)(X)
    assert tf_tapes.recomputed_by(found[0]) is tf.sin and not tf_tapes.recomputed_by(tf.sin)


def test_a_later_call_gets_what_the_outer_layer_has_handed_down():
    class Outer(layers.Layer):
        def call(self, x, training=None):
            contexts.append(keras_layers.call_context(x))
            return x

    contexts, dropout = [], layers.Dropout(0.5)
    Outer()(X, training=True)
    dropout.add_loss(X[0, 0])
    with contexts[0]():
        assert (dropout(X).numpy() != 1).all() and len(dropout.losses) == 1
    tools.assert_same([dropout(X)], [X])


def test_a_mask_is_copied():
    masked, other = layers.Masking()(tf.constant([[[0.0], [1.0]]])), tf.constant([[[5.0], [1.0]]])
    keras_layers.copy_mask(masked, other)
    tools.assert_same([layers.GlobalAveragePooling1D()(other)], [[[1.0]]])


def test_the_logits_are_those_that_a_cross_entropy_reads():
    def check(x):
        for output in (keras.activations.softmax(x), keras.activations.sigmoid(x)):
            assert keras_layers.logits_of(output) is x
        assert keras_layers.logits_of(tf.sin(x)) is None
        assert tf.executing_eagerly() or keras_layers.logits_of(tf.sigmoid(x)) is x

    check(X)
    tf.function(check, autograph=False)(X)


def test_a_duplicate_knows_its_original():
    @tf.function(jit_compile=True, autograph=False)
    def function(x):
        y = tf.nn.softmax(duplication.unscaled(tf.cast(x, tf.float16), tf.constant(2.0)))
        copy = duplication.copy_for(duplication.Reader.PEAK, y)
        assert copy is not y and duplication.original_of(copy.op) is y.op
        assert duplication.original_of(y.op) is y.op

    function.get_concrete_function(X)
