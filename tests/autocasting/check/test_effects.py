"""The check changes nothing, whatever the step and the other threads do."""

import concurrent.futures
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from tests.helpers import checking, delicate, marks, tools
from tests.helpers.cases import Custom, chain, dense
from tests.helpers.checking import GAVE_UP, MOVED, TARGETS, YEARS, kept, warned

X = delicate.X


class Eventful(keras.Sequential):
    """Its step draws from every kind of generator, and writes every kind of state."""

    def __init__(self, wrap):
        norm = layers.SpectralNormalization(dense("a"))
        parts = [norm, layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(4)]
        super().__init__([keras.Input((16,)), *parts])
        self.steps, self.generator = tf.Variable(0), tf.random.Generator.from_seed(0)
        self.table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
        self.logged, self.step = [], wrap(self._step)

    def train_step(self, data):
        return self.step(data)

    def _step(self, data):
        self.table.insert(0, self.table.lookup(tf.constant(0)) + 1)
        noise = self.generator.normal([]) + tf.random.normal([]) + tf.cast(self.steps, "float32")
        self.steps.assign_add(1)
        logs = super().train_step((data[0] + noise, data[1]))
        tf.numpy_function(self.logged.append, [logs["loss"]], [])
        return logs


@pytest.mark.parametrize("wrap", [lambda step: step, *marks.full([tf.function])])
def test_it_writes_no_state_and_takes_no_batch(wrap):
    def trained(check):
        keras.utils.set_random_seed(0)
        model = tf_mixed.autocast(Eventful(wrap), check=check)
        model.compile("sgd", "mse", metrics=["mae"], jit_compile=False)
        batches = ((X + i, X[:, :4]) for i in range(9))
        logs = model.fit(batches, steps_per_epoch=3, shuffle=False, verbose=0).history
        state = [*model.variables, *model.optimizer.variables, model.steps, model.generator.state]
        assert model.table.lookup(tf.constant(0)) == len(model.logged) == 3
        return [*tools.values(state), *logs.values()]

    tools.assert_same(trained(True), trained(False))


def test_a_loader_that_draws_from_numpy_meanwhile_never_repeats_itself():
    drawn = []

    def draw_in_another_thread(_, x):
        (loader := threading.Thread(target=lambda: drawn.append(np.random.random()))).start()
        loader.join()
        return x

    model, x = chain(X, dense("a"), Custom(draw_in_another_thread))
    tf_mixed.autocast(model, x).compile("sgd", "mse", jit_compile=False)
    model.fit(x, X[:, :4], verbose=0)
    assert len(set(drawn)) == len(drawn) > 3


def test_a_step_that_reads_an_iterator_loses_no_item_and_its_call_is_compared():
    items = iter(tf.data.Dataset.range(100))

    def step(model, data, keras_step):
        return keras_step((data[0] + 0 * tf.cast(next(items), "float32"), data[1]))

    model = tf_mixed.autocast(checking.years(checking.with_step(step)))
    model.compile("sgd", "mse", jit_compile=False)
    assert MOVED in warned(model.fit, YEARS, TARGETS, 16, verbose=0)
    assert next(items) == 2 and kept(model) == ["culprit"]


def test_a_call_with_an_effect_runs_in_float32():
    seen = []

    def through_python(_, x):
        return tf.ensure_shape(
            tf.numpy_function(lambda v: seen.append(1) or v, [x], x.dtype), x.shape
        )

    model, x = chain(X, Custom(through_python), dense("a"))
    exact, seen[:] = model(x), []
    message = warned(tf_mixed.autocast(model).predict_on_batch, x)
    assert GAVE_UP in message and "PyFunc" in message and "check=False" in message and seen == [1]
    tools.assert_close(model.predict_on_batch(x), exact, atol=1e-6)
    assert "0 of 2" in tf_mixed.autocast_summary(model)


def test_it_leaves_the_added_losses_of_the_latest_call():
    model, x = delicate.ssim()
    tf_mixed.autocast(model, keep_float32="culprit")(x)
    (before,) = model.losses
    tf_mixed.autocast_check(model, model, x)
    assert model.losses[0] is before


def test_an_eager_step_and_its_metric_keep_their_python_state():
    class Rows(keras.Metric):
        def __init__(self):
            super().__init__(name="rows")
            self.seen = []

        def update_state(self, y, output, sample_weight=None):
            self.seen.append(output)

        def reset_state(self):
            self.seen = []

        def result(self):
            return tf.shape(tf.concat(self.seen, 0))[0]

    class Remembering(keras.Sequential):
        def test_step(self, data):
            self.latest = vars(self).get("latest", 0.0) + tf.reduce_mean(self(data[0]))
            return super().test_step(data)

    model = tf_mixed.autocast(Remembering([keras.Input((16,)), dense("a")]))
    model.compile(loss="mse", metrics=[Rows()], run_eagerly=True)
    for rows in (2, 8):  # the second is traced anew, once the metric exists
        assert model.evaluate(X, X, rows, verbose=0, return_dict=True)["rows"] == 8
    assert np.isfinite(model.latest)


def test_other_threads_notice_nothing():
    """One calls the same model and takes gradients, and one fits its own, amid a check."""
    is_inside, may_leave = threading.Event(), threading.Event()

    def waiting(model, data, _):
        is_inside.set()
        assert may_leave.wait(120)
        return checking.plain_step(model, *data)

    model = checking.with_step(waiting)([keras.Input((16,)), dense("a"), layers.Dropout(0.5)])
    tf_mixed.autocast(model).compile("sgd", jit_compile=False)
    model(X)
    before = checking.patchable()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        training = pool.submit(model.fit, X, X, verbose=0)
        try:
            assert is_inside.wait(60) and checking.patchable() == before
            assert 0.2 < np.mean(model(X, training=True) == 0) < 0.8
            kind = checking.with_step(lambda own, data, _: checking.plain_step(own, *data))
            with pytest.warns(UserWarning, match=MOVED):
                assert checking.update_error(lambda: checking.years(kind)) < 0.02
        finally:
            may_leave.set()
        assert np.isfinite(training.result().history["loss"]).all()


def test_threads_that_predict_at_once_all_wait_for_the_check():
    exact = (model := checking.years())(YEARS)
    tf_mixed.autocast(model).compile(jit_compile=False)
    with concurrent.futures.ThreadPoolExecutor(3) as pool, tools.ignoring(MOVED):
        found = list(pool.map(model.predict_on_batch, [YEARS] * 3))
    assert tools.worst_error(found, [exact] * 3) < 0.02
