"""Which metrics have states that the ranks may add up."""

import keras
import pytest
from keras import ops

from tf_mixed.horovod import summing


class Custom(keras.Metric):
    def __init__(self, update, shape=(), dtype="float32"):
        super().__init__()
        self.update, self.state = update, self.add_variable(shape, "zeros", dtype)
        self.count = self.add_variable((), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        self.count.assign_add(1)
        self.state.assign(self.update(self.state, y, prediction, self.count))


class OfLogits(keras.metrics.MeanIoU):
    def update_state(self, y, logits, sample_weight=None):
        super().update_state(y, ops.argmax(logits, -1))


class Tracker(keras.metrics.Mean):
    def update_state(self, named):
        super().update_state(named["value"])


@pytest.mark.parametrize(
    ("make", "holds_sums"),
    [
        (lambda: Custom(lambda s, y, p, n: s + ops.sum(y * p)), True),
        (lambda: Custom(lambda s, y, p, n: s + ops.sum(y * p, (0, 1, 2)), (5,)), True),
        (lambda: Custom(lambda s, y, p, n: s + ops.count_nonzero(p > y), dtype="int32"), True),
        (lambda: OfLogits(3), True),
        (Tracker, True),
        (lambda: Custom(lambda s, y, p, n: ops.maximum(s, ops.max(p))), False),
        (lambda: Custom(lambda s, y, p, n: ops.minimum(s, ops.min(p))), False),
        (lambda: Custom(lambda s, y, p, n: s + (ops.mean(p) - s) / n), False),
        (lambda: Custom(lambda s, y, p, n: 0.99 * s + ops.mean(p)), False),
        (lambda: Custom(lambda s, y, p, n: ops.mean(p)), False),
        (lambda: Custom(lambda s, y, p, n: s + p["boxes"]), False),
    ],
)
def test_only_sums_count_and_the_trial_leaves_no_trace(make, holds_sums):
    assert summing.holds_sums(metric := make(), keras.Sequential()) == holds_sums
    assert not any(variable.numpy().any() for variable in metric.variables)


def test_a_metric_that_needs_the_shape_of_the_model_s_output():
    metric = Custom(lambda s, y, p, n: s + ops.sum(ops.matmul(p, ops.ones((7, 1)))))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(7)])
    assert summing.holds_sums(metric, model) and not summing.holds_sums(metric, keras.Sequential())
