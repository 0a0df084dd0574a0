"""A model's gradients as `fit` finds them, and their errors against float32's."""

import keras
import numpy as np
import tensorflow as tf

import tf_mixed

Adaptive, Stock = tf_mixed.AdaptiveLossScaleOptimizer, keras.optimizers.LossScaleOptimizer


class Recorder(keras.Optimizer):
    """Keeps the gradients that it is given, and leaves the weights alone."""

    def __init__(self, **kwargs):
        super().__init__(learning_rate=1.0)

    def build(self, variables):
        super().build(variables)
        self.seen = [self.add_variable_from_reference(v) for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        self.assign(self.seen[self._get_variable_index(variable)], tf.convert_to_tensor(gradient))

    def gradients(self):
        return [v.numpy().astype("float64") for v in self.seen]


def build(builder, policy="mixed_float16"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    return builder()


def fitted_gradients(builder, wrap=None, steps=3, policy="mixed_float16", **compile_arguments):
    """The gradients of the last of some `fit` steps. Without `wrap`, those of float32."""
    model, x, y, settings = build(builder, policy if wrap else "float32")
    recorder = Recorder()
    model.compile(wrap(recorder) if wrap else recorder, **settings, **compile_arguments)
    model.fit(x, y, batch_size=len(x), epochs=steps, shuffle=False, verbose=0)
    assert int(recorder.iterations.numpy()) > 0
    return recorder.gradients()


def worst_error(gradients, reference):
    """The largest relative error. It is inf for a NaN, and for all but zero in place of zero."""

    def error(gradient, exact):
        if not np.isfinite(gradient).all():
            return np.inf
        if not exact.any():
            return np.inf if gradient.any() else 0.0
        return np.linalg.norm(gradient - exact) / np.linalg.norm(exact)

    return max(error(*pair) for pair in _with_reference(gradients, reference))


def flushed_share(gradients, reference):
    """The share of entries that are zero, but not in `reference`. NaN if one is not finite."""
    pairs = _with_reference(gradients, reference)
    if not all(np.isfinite(g).all() for g, _ in pairs):
        return np.nan  # which is neither below a bound nor above it
    return sum(np.sum((g == 0) & (r != 0)) for g, r in pairs) / sum(r.size for _, r in pairs)


def _with_reference(gradients, reference):
    """Pairs in float64, since the squares in a norm leave the range of narrower formats."""
    pairs = [
        (np.asarray(g).astype("float64"), np.asarray(r).astype("float64"))
        for g, r in zip(gradients, reference, strict=True)
    ]
    assert pairs, "There is nothing to compare."
    for g, r in pairs:
        assert g.shape == r.shape, f"The shape is {g.shape}, and the reference's is {r.shape}."
        assert np.isfinite(r).all(), "The reference is not finite."
    return pairs
