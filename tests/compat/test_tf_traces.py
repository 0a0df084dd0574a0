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
