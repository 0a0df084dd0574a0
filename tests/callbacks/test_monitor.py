import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import marks, tools
from tf_mixed.callbacks.monitor import Timeline


def compiled(**how):
    model, x, y, settings = tools.build(lambda: models.deep_sigmoid(2))
    model.compile(tools.Adaptive(keras.optimizers.SGD(), 1024.0), **settings, **how)
    x[9] = np.nan
    return model, x, y


@pytest.mark.parametrize("how", [{"jit_compile": True, "steps_per_execution": 2}, {}])
def test_every_logger_shows_the_scale_even_if_it_comes_first(how, tmp_path, capsys):
    model, x, y = compiled(**how)
    model.get_layer("dense_1").kernel.assign(1e-3 * np.eye(16))  # so that the scales differ
    monitor = tf_mixed.LossScaleMonitor(every=2)
    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    history = model.fit(
        x, y, 8, 2, 1, [*loggers, monitor], shuffle=False, validation_data=(x, y)
    ).history
    assert (history["loss_scale"], history["skipped_steps"]) == ([512, 256], [1, 2])
    assert "val_loss" in history and "val_loss_scale" not in history
    assert "skipped_steps: 2" in capsys.readouterr().out
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["loss_scale"]) for row in rows] == [512, 256]
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    scales, last = model.optimizer.layer_scales.values(), list(rows)[-1]
    assert float(last["layer_scale_min"]) == min(scales) < max(scales)
    assert float(last["layer_scale_max"]) == max(scales)
    (events,) = (tmp_path / "scales").glob("events*")
    records = tf.data.TFRecordDataset(str(events)).as_numpy_iterator()
    *_, event = map(tf.compat.v1.Event.FromString, records)
    buckets = tf.make_ndarray(event.summary.value[0].tensor)
    assert (event.step, buckets[:, 2].sum(), buckets[-1, 1]) == (1, 3, np.log2(max(scales)))
    (events,) = (tmp_path / "train").glob("events*")
    records = tf.data.TFRecordDataset(str(events)).as_numpy_iterator()
    assert any(b"epoch_loss_scale" in record for record in records)

    assert (monitor.steps, monitor.skipped) == ([0, 2, 4, 6], [1, 0, 1, 0])
    assert list(monitor.scales) == ["dense_0", "dense_1", "head", "(loss)"]
    figure = monitor.plot(tmp_path / "scales.png")
    assert figure.axes[0].collections[0].get_array().shape == (4, 4)
    assert list(figure.axes[0].lines[0].get_xdata()) == [1, 5]
    assert list(model.fit(x, y, 8, verbose=0).history) == ["loss"]


def test_a_fit_that_failed_leaves_nothing_behind():
    model, x, y = compiled()
    fail = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(x, y, 8, verbose=0, callbacks=[tf_mixed.LossScaleMonitor(), fail])
    assert list(model.fit(x, y, 8, verbose=0).history) == ["loss"]


@pytest.mark.parametrize("callback", [tf_mixed.LossScaleMonitor, tf_mixed.OverflowGuard])
def test_another_optimizer_is_refused_with_the_fix(callback):
    model, x, y, settings = tools.build(models.mlp)
    model.compile("adam", **settings)
    with pytest.raises(ValueError, match="AdaptiveLossScaleOptimizer"):
        model.fit(x, y, verbose=0, callbacks=[callback()])


@given(st.lists(st.booleans(), min_size=1, max_size=400), st.integers(2, 9), st.integers(1, 3))
def test_the_timeline_is_bounded_and_loses_no_skip(skips, limit, steps):
    timeline = Timeline(1, limit)
    for skipped in skips:
        timeline.add(steps, skipped, dict)
        assert len(timeline.columns) <= limit
    assert sum(column.skipped for column in timeline.columns) == sum(skips)
    edges = [column.first_step // steps for column in timeline.columns] + [len(skips)]
    for column, start, end in zip(timeline.columns, edges, edges[1:], strict=False):
        assert column.skipped == sum(skips[start:end])


def test_an_evaluation_during_training_gets_no_extra_logs():
    model, x, y = compiled()
    seen = []
    evaluate = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(model.evaluate(x, y, verbose=0))
    )
    with pytest.warns(UserWarning, match="no update"):
        history = model.fit(x, y, verbose=0, callbacks=[tf_mixed.LossScaleMonitor(), evaluate])
    assert np.ndim(seen[0]) == 0 and history.history["skipped_steps"] == [1]


@pytest.mark.parametrize("is_built", [False, True])
def test_the_steps_go_on_after_a_resume(is_built, tmp_path):
    model, x, y = compiled()
    model.fit(x, y, 8, 2, verbose=0, shuffle=False)
    model.save_weights(tmp_path / "a.weights.h5")
    model, monitor = compiled()[0], tf_mixed.LossScaleMonitor(every=2)
    if is_built:
        model.optimizer.build(model.trainable_weights)
    load = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.load_weights(tmp_path / "a.weights.h5")
    )
    history = model.fit(x, y, 8, verbose=0, shuffle=False, callbacks=[monitor, load]).history
    assert (monitor.steps, monitor.skipped, history["skipped_steps"]) == ([8, 10], [1, 0], [3])


@pytest.mark.parametrize(
    "how", [{}, *marks.full([{"jit_compile": True, "steps_per_execution": 3}])]
)
@pytest.mark.slow
def test_adding_callbacks_does_not_trace_the_step_again(how):
    def traces(*fits):
        model, x, y = compiled(**how)
        calls, step = [], model.train_step
        model.train_step = lambda data: (calls.append(None), step(data))[1]
        for kinds in fits:
            model.fit(x, y, 8, verbose=0, shuffle=False, callbacks=[kind() for kind in kinds])
        return len(calls)

    both = [tf_mixed.LossScaleMonitor, tf_mixed.OverflowGuard]
    assert traces([], both) == traces(both, []) == traces([]) > 0
