"""A diagnosis changes nothing, and takes one backward pass for each forward one."""

import concurrent.futures
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_mixed
from tests.helpers import cases, checking, delicate, tools
from tests.helpers.cases import Custom, chain, dense

X = delicate.X


def gan(middle=lambda _, x: x):
    (model := cases.Gan(middle)).compile(tools.Recorder(), tools.Recorder())
    return model


def test_a_step_s_variables_and_tables_stay_as_they_are():
    count, table = tf.Variable(0), tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)

    def counting(_, x):
        count.assign_add(1)
        return x

    def recording(_, x):
        table.insert(1, 1)
        return x

    assert tf_mixed.diagnose(gan(counting), X).layers and count.numpy() == 0
    assert "LookupTableInsert" in str(tf_mixed.diagnose(gan(recording), X).warnings)
    assert table.size() == 0


def test_a_step_that_reads_an_iterator_is_refused():
    items = iter(tf.data.Dataset.from_tensors(1.0).repeat(2))
    with pytest.raises(ValueError, match=r"IteratorGetNext.*one of its parts"):
        tf_mixed.diagnose(gan(lambda _, x: x * next(items)), X)
    assert len(list(items)) == 2


def test_each_backward_pass_has_a_forward_pass_of_its_own():
    passes = []

    @tf.custom_gradient
    def like_cudnn(x):
        passes.append(own := [])
        return x, lambda gradient: own.append(1) or gradient

    # Its gradient overflows at the first scales that are tried.
    loud = dense("loud", None, 3000), Custom(lambda _, x: like_cudnn(x)), dense("next", None, 1e-3)
    tf_mixed.diagnose(*chain(X * 1e-3, *loud))
    assert max(map(len, passes)) == 1

    class Twice(keras.Model):
        def train_step(self, x):
            for layer in self.part.layers[::2]:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(self.part(x) ** 2)
                self.optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    model = Twice()
    model.part = keras.Sequential([keras.Input((16,)), dense("a"), loud[1], dense("b")])
    model.compile("sgd")
    tf_mixed.diagnose(model, X)
    assert max(map(len, passes)) == 1


@pytest.mark.slow
def test_two_threads_get_their_own_reports_and_leave_no_patch():
    tf_mixed.diagnose(gan(), X)  # installs what stays for good
    before, models = checking.patchable(), [gan(), gan()]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda model: tf_mixed.diagnose(model, X), models))
    assert checking.patchable() == before
    for model, report in zip(models, reports, strict=True):
        assert report.layers == tf_mixed.diagnose(model, X).layers


def test_another_thread_keeps_its_dropout():
    zeros, main = [], threading.current_thread()

    def call_from_another_thread(_, x):
        if threading.current_thread() is main:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                zeros.append(np.mean(pool.submit(dropout, X, training=True).result().numpy() == 0))
        return x

    (dropout := keras.layers.Dropout(0.5))(X)
    tf_mixed.diagnose(*chain(X, dropout, Custom(call_from_another_thread)))
    assert min(zeros) > 0.2
