"""What a model minimizes: a loss on what its `call` returns, or what its `train_step` does."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats, scopes
from tf_mixed.compare import probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_models, patches, tf_graphs
from tf_mixed.errors import UserError

Loss = Callable[[Batch, Any], tf.Tensor]
# Answers this thread's calls of `GradientTape.gradient`, or returns None to leave one to the tape.
_STAND_IN = contextvars.ContextVar[Callable[[Any, Any], Any] | None]("stand_in", default=None)


def own_loss(model: keras.Model) -> Loss:
    return lambda batch, outputs: model.compute_loss(batch.x, batch.y, outputs, batch.sample_weight)


def choose(model: keras.Model, loss: Any, batch: Batch) -> tuple[Loss, str | None]:
    """The loss, and its name if it had to be guessed. It builds the model."""
    outputs = probe.first_outputs(model, batch.x)
    if loss is not None:
        return _summed(model, loss), None
    compiled = keras_models.compiled_with(model, "loss") is not None
    if compiled and batch.y is None:
        raise UserError("The model's loss needs targets. Pass `y` too.")
    if compiled or type(model).compute_loss is not keras.Model.compute_loss:
        return own_loss(model), None
    if batch.y is None:
        return _summed(model, lambda _, output: tf.square(output)), "the mean square of the outputs"
    targets, output = keras.tree.flatten(batch.y), outputs(with_python=True)[0]
    if (
        len(targets) == 1
        and targets[0].dtype.is_integer
        and targets[0].shape != output.shape
        and output.shape[-1] > 1
    ):
        logits = not (output.min() >= 0 and np.allclose(output.sum(-1), 1, atol=1e-2))
        entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=logits)
        return _summed(model, entropy), "sparse categorical cross-entropy"
    return _summed(model, keras.losses.MeanSquaredError()), "the mean squared error"


def _summed(model: keras.Model, losses: Any) -> Loss:
    """`losses` is one loss for all outputs, or as for `compile` a list or dictionary of them."""
    is_config = isinstance(losses, dict) and "class_name" in losses
    is_one = is_config or not keras.tree.is_nested(losses)

    def loss(batch: Batch, structure: Any) -> tf.Tensor:
        outputs = [floats.widened(output) for output in probe.float_tensors(structure)]

        def per_output(values: Any, name: str) -> list[Any]:
            found = keras.tree.flatten(_in_order(values, name, model, structure))
            if len(found) != len(outputs):
                raise UserError(
                    f"The model has {len(outputs)} outputs, and `{name}` has {len(found)}."
                )
            return found

        targets = [None] * len(outputs) if batch.y is None else per_output(batch.y, "y")
        functions = [losses] * len(outputs) if is_one else per_output(losses, "loss")
        terms = [
            tf.reduce_mean(keras.losses.get(function)(target, output))
            for function, target, output in zip(functions, targets, outputs, strict=True)
            if function is not None
        ]
        terms = [0.0, *terms, *model.losses]  # a model's outputs may all be whole numbers
        return tf.add_n([tf.cast(tf.reduce_sum(term), tf.float32) for term in terms])

    return loss


def _in_order(values: Any, name: str, model: keras.Model, outputs: Any) -> Any:
    """A dictionary's values in the order of the flattened outputs."""
    if not isinstance(values, dict) or isinstance(outputs, dict):  # two of them flatten alike
        return values
    keys = keras_models.output_names(model) or list(values)
    if missing := [key for key in keys if key not in values]:
        raise UserError(f"`{name}` has no entry for the output {missing[0]!r}. Add one.")
    return [values[key] for key in keys]


class Term(NamedTuple):
    loss: tf.Tensor
    weights: list[tf.Variable]  # those that it trains


# The outputs and the terms for a batch. Call it within `probe.watching`.
Objective = Callable[[Batch], tuple[list[tf.Tensor], list[Term]]]


def weights_of(model: keras.Layer) -> list[tf.Variable]:
    """Within `probe.watching`, one that the model has assigned to is a tensor."""
    return [weight.value for weight in model.trainable_weights]


def through_call(model: keras.Model, loss: Loss | None, training: bool = True) -> Objective:
    def objective(batch: Batch) -> tuple[list[tf.Tensor], list[Term]]:
        outputs = model(batch.x, training=training)
        terms = [Term(floats.widened(loss(batch, outputs)), weights_of(model))] if loss else []
        return probe.float_tensors(outputs), terms

    return objective


def any_loss(model: keras.Model) -> Loss:
    """Stands in for an unknown loss, and sends a gradient to every output."""

    def loss(_: Batch, outputs: Any) -> tf.Tensor:
        random = np.random.default_rng(0)
        wide = [tf.cast(output, tf.float32) for output in probe.float_tensors(outputs)]
        total = sum(tf.reduce_sum(t * random.standard_normal(t.shape, "float32")) for t in wide)
        # As in `fit`, where terms of different types cannot be added.
        return keras.ops.sum([total, *map(keras.ops.sum, model.losses)])

    return loss


def through_train_step(model: keras.Model) -> Objective:
    """Runs the step, and notes each loss that it differentiates. Its optimizers do nothing."""
    if not keras_models.optimizers_of(model):
        raise UserError(
            "The model has no `call`, so it can run only through its `train_step`. Compile it "
            "first, or pass one of its parts."
        )

    def objective(batch: Batch) -> tuple[list[tf.Tensor], list[Term]]:
        terms = []

        def gradient(target: Any, sources: Any) -> Any:
            weights = [floats.backend_value(source) for source in tf.nest.flatten(sources)]
            if not set(map(id, weights)) & set(map(id, weights_of(model))):
                return None  # as for a gradient penalty
            parts = [tf.reduce_sum(floats.widened(part)) for part in tf.nest.flatten(target)]
            terms.append(Term(tf.add_n(parts), weights))
            return tf.nest.pack_sequence_as(sources, [tf.zeros_like(w) for w in weights])

        with contextlib.ExitStack() as stack:
            stack.enter_context(optimizers_idle(model, lambda *_: None))
            stack.enter_context(patches.installed(patches.TAPE_GRADIENT, _with_stand_in))
            stack.enter_context(scopes.assigned(_STAND_IN, gradient))
            model.train_step(keras.utils.pack_x_y_sample_weight(*batch))
        if not terms:
            raise UserError(
                "The model's `train_step` took no gradient of its weights with a "
                "`tf.GradientTape`. Pass one of its parts."
            )
        return [], terms

    return objective


@contextlib.contextmanager
def optimizers_idle(model: keras.Model, apply: Callable[[Any, Any], None]) -> Iterator[None]:
    """The model's optimizers scale nothing, and hand `apply` the gradients and their weights."""

    outermost = tf_graphs.function_graph()

    @tf.autograph.experimental.do_not_convert
    def apply_lists(own: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
        # A `tf.function` inside the step may create variables only in this, its first trace.
        if not own.built and tf_graphs.function_graph() is not outermost:
            with keras.name_scope(own.name, caller=own):
                own.build(list(trainable_variables))
            own.built = True
        apply(grads, trainable_variables)

    @tf.autograph.experimental.do_not_convert
    def apply_pairs(own: keras.Optimizer, grads_and_vars: Any, **_: Any) -> None:
        apply_lists(own, *zip(*grads_and_vars, strict=True))

    methods: dict[str, Any] = {
        **dict.fromkeys(("apply", "apply_unscaled"), apply_lists),
        **dict.fromkeys(("scale_loss", "unscale_gradients"), lambda own, x, *a, **k: x),
        "apply_gradients": apply_pairs,
    }
    with contextlib.ExitStack() as stack:
        for own in keras_models.optimizers_in_step(model):
            for name, method in methods.items():
                stack.enter_context(scopes.shadowed(own, name, functools.partial(method, own)))
        yield


def _with_stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    def gradient(tape: tf.GradientTape, target: Any, sources: Any, *a: Any, **k: Any) -> Any:
        found = stand_in(target, sources) if (stand_in := _STAND_IN.get()) else None
        return original(tape, target, sources, *a, **k) if found is None else found

    return gradient
