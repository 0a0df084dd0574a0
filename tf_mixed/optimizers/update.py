"""Checks gradients, and has the inner optimizer apply them only if they are finite."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import finite, floats, scopes, xla
from tf_mixed.compat import keras_optimizers, tf_xla
from tf_mixed.optimizers.gradients import Gradient, Gradients, map_present, values_of

_SAMPLE_SIZE = 1024

# Runs an update if a predicate holds.
RunIf = Callable[[tf.Tensor, Callable[[], object]], None]
_Checked = Sequence[tuple[Gradient, tf.DType]]  # each with the format of its variable


class UpdateOutcome(NamedTuple):
    applied: tf.Tensor
    sampled_peak: tf.Tensor  # the largest magnitude in a sample of the true gradients
    keeps_scale: tf.Tensor | bool = False  # a scaler knows that a skip has another cause


def apply_if_finite(
    inner: keras.Optimizer, gradients: Gradients, variables: Sequence[Any], allowed: Any
) -> UpdateOutcome:
    run_if: RunIf
    if tf_xla.will_be_compiled():
        check, run_if = _check_by_sums if finite.on_cpu() else _check_by_peaks, run_if_under_xla()
    else:  # nothing fuses, so unscale each gradient once, for the check and the update
        gradients = map_present(Gradient.unscaled, gradients)
        check, run_if = _check_each, by_conditional

    pairs = zip(gradients, variables, strict=True)
    present = [(g, tf.as_dtype(variable.dtype)) for g, variable in pairs if g is not None]
    applied = check(present) & allowed
    if any(member.global_clipnorm for member in keras_optimizers.members(inner)):
        # Keras turns every weight into NaN when the norm of finite gradients overflows.
        norms = [tf.nn.l2_loss(_true_values(gradient)) for gradient, _ in present]
        applied &= tf.math.is_finite(2 * tf.add_n(norms))

    def update() -> None:
        true = [g and (g.unscaled_tensor() if g.copies is None else g.copies) for g in gradients]
        apply_reduced(inner, true, variables)

    run_if(applied, update)
    shared = [gradient for gradient, _ in present if not gradient.is_local]
    return UpdateOutcome(
        applied, _sampled_peak([shared[0], shared[-1]]) if shared else tf.constant(0.0)
    )


def _check_each(checked: _Checked) -> tf.Tensor:
    as_applied = [tf.cast(gradient.tensor, dtype) for gradient, dtype in checked]
    values = list(map(values_of, as_applied))
    if tf.executing_eagerly() or xla.is_worth_compiling(values):
        return finite.all_finite(as_applied)
    return finite.conjunction(list(map(finite.is_all_finite, values)))


def _check_by_peaks(checked: _Checked) -> tf.Tensor:
    """The form for a GPU. Per-layer scales need the same peaks, and XLA finds them once."""
    usual = [g for g, dtype in checked if dtype == tf.float32]
    others = [g.is_finite_as(dtype) for g, dtype in checked if dtype != tf.float32]
    peaks = floats.peaks([values_of(g.tensor) for g in usual])
    factors = tf.stack([1.0 if g.factor is None else g.factor for g in usual])
    return finite.conjunction([finite.is_all_finite(tf.maximum(peaks, 0.0) * factors), *others])


def _check_by_sums(checked: _Checked) -> tf.Tensor:
    """The form for a CPU. What is finite stays so under a factor of at most 1."""
    factors = {id(g.factor): g.factor for g, _ in checked if g.factor is not None}
    return finite.sums_first(
        [(values_of(g.tensor), dtype) for g, dtype in checked],
        lambda i: checked[i][0].is_finite_as(checked[i][1]),
        suffices=finite.conjunction([factor <= 1 for factor in factors.values()]),
    )


def _true_values(gradient: Gradient) -> tf.Tensor:
    return tf.cast(values_of(gradient.unscaled_tensor()), tf.float32)


def _sampled_peak(gradients: Sequence[Gradient]) -> tf.Tensor:
    samples = [
        g._replace(tensor=tf.reshape(values_of(g.tensor), [-1])[:_SAMPLE_SIZE]) for g in gradients
    ]
    return floats.largest_magnitude(tf.concat(list(map(_true_values, samples)), 0))


def run_if_under_xla() -> RunIf:
    """The fastest form for this machine. docs/performance.md has the measurements."""
    return by_loop if finite.on_cpu() else by_selection


def by_selection(predicate: tf.Tensor, update: Callable[[], object]) -> None:
    """The form for XLA on a GPU: always update, then keep the old value or the new.

    The choice fuses into the update's kernels. A loop would stall while the host reads its
    predicate.
    """
    traced = tf.function(update, autograph=False).get_concrete_function()
    old = [(variable, tf.identity(variable)) for variable in traced.variables]
    traced()
    for variable, value in old:
        variable.assign(tf.where(predicate, variable, value))


def by_loop(predicate: tf.Tensor, update: Callable[[], object]) -> None:
    """The form for XLA on a CPU: a loop of zero or one trip.

    A loop updates its variables in place. XLA gives the results of a conditional buffers of their
    own, and copies every weight and moment through them.
    """

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        update()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, body, [predicate])


def by_conditional(predicate: tf.Tensor, update: Callable[[], object]) -> None:
    """The form for eager execution and plain graphs, whose variables may lie on many devices."""

    def branch() -> None:
        update()

    tf.cond(predicate, branch, lambda: None)


def apply_reduced(optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Any) -> None:
    """`optimizer.apply`, also in the cross-replica context of a strategy.

    There it finds no replica context and so does not reduce the gradients a second time, and its
    conditionals (accumulation, EMA) hold no `merge_call`, which TensorFlow forbids.
    """
    with contextlib.ExitStack() as stack:
        if tf.distribute.has_strategy():
            extended = tf.distribute.get_strategy().extended
            stack.enter_context(scopes.shadowed(extended, "_use_merge_call", lambda: False))
        type(optimizer).apply(optimizer, gradients, variables)  # a stand-in shadows the instance's
