"""A trace is dropped if it holds what has changed, and only then."""

import keras
import tensorflow as tf

from tf_mixed import transactions
from tf_mixed.compat import tf_traces


class Counted:
    def __init__(self, body):
        self.traces = 0

        def function():
            self.traces += 1
            return body()

        self.function = tf.function(function, autograph=False)


def traces(*counted):
    for each in counted * 2:
        each.function()
    return [each.traces for each in counted]


def test_the_users_of_a_variable_and_of_a_tensor():
    variable, constant = keras.Variable(1.0), tf.constant([1.0, 2.0])
    first, second = Counted(lambda: variable + 0), Counted(lambda: constant + 0)
    assert traces(first, second) == [1, 1]
    outer = Counted(second.function)
    assert traces(outer) == [1]
    tf_traces.retrace_users_of([variable])
    assert traces(first, second, outer) == [2, 1, 1]
    tf_traces.retrace_users_of([constant])
    assert traces(first, second, outer) == [2, 2, 2]


def test_a_version_reaches_the_callers_of_a_cached_trace_and_leaves_a_branch():
    versions = [tf_traces.Version()]

    def use():
        tf_traces.depend_on(versions[-1:])

    inner = Counted(lambda: tf.cond(tf.random.uniform([]) < 2, use, lambda: None))
    outer, other = Counted(inner.function), Counted(lambda: None)
    assert traces(inner, outer, other) == [1, 1, 1]
    versions.append(tf_traces.Version())
    with transactions.undone():
        tf_traces.note_replacement(*versions)
        versions.pop()
    assert traces(outer, inner, other) == [1, 1, 1]
    versions.append(tf_traces.Version())
    tf_traces.note_replacement(*versions)
    assert traces(outer, inner, other) == [2, 2, 1]


def test_a_stale_trace_of_another_shape_does_not_blur_the_new_one():
    variable, shapes = tf.Variable(1.0), []
    function = tf.function(lambda x: shapes.append(x.shape) or x * variable, reduce_retracing=True)
    for length in (8, 3):
        function(tf.ones(length))
    tf_traces.retrace_users_of([variable])
    function(tf.ones(3))
    assert shapes[1].as_list() == [None] and shapes[2].as_list() == [3]


def test_a_repeated_function_notices_all_that_a_plain_one_would():
    weight, traces = tf.Variable(1.0), []

    def function(batch):
        traces.append(None)
        return len(traces), weight * tf.reduce_sum(batch["b"]) - tf.cast(batch["a"], tf.float32)

    def thrice(b, a=1):
        batch = {"b": tf.ones(b), "none": None, "a": tf.constant(a)}
        (found,) = {tuple(map(float, repeated(batch))) for _ in range(3)}
        return found

    repeated = tf_traces.Repeated(function)
    assert [thrice(3), thrice(4), thrice(3), thrice(3, 0.5)] == [(1, 2), (2, 3), (1, 2), (3, 2.5)]
    with tf_traces.traced_as("another"):
        assert thrice(3, 0.5) == (4, 2.5)
    assert thrice(3, 0.5) == (3, 2.5)
    tf_traces.retrace_users_of([weight])
    assert thrice(3, 0.5) == (5, 2.5)
