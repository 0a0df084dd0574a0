"""The parts, weights and policies of a layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking, stateless_scope
from keras.src.layers.layer import CallContext

from tf_mixed import transactions

QUANTIZED = ("int8", "int4")  # Keras gives such layers a gradient of their own


def own_policy(layer: keras.Layer) -> keras.DTypePolicy:
    """Its policy, also where that is one entry of a map."""
    policy = layer.dtype_policy
    if not isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy
    return policy[layer.path] if layer.path else policy.default_policy


def set_own_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Unlike Keras's setter, it changes no map that other layers share, and quantizes nothing."""
    transactions.assign(vars(layer), "_dtype_policy", policy)


def rounds_inputs_of_logits(layer: keras.Layer) -> bool:
    """Whether it is a reversible embedding that, being quantized, passes no true gradient on."""
    return bool(vars(layer).get("inputs_quantizer")) and hasattr(layer, "tie_weights")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and the layers in it at any depth, each once, parents first."""
    return list(model._flatten_layers())


def all_metrics(model: keras.Layer) -> list[keras.Metric]:
    """Those that its layers hold, and the members of those that `compile` has made."""
    found = list(model.metrics)
    return found + [member for metric in found for member in getattr(metric, "metrics", ())]


def is_keras_layer(layer: keras.Layer) -> bool:
    """Whether it is exactly one of Keras's own layers, and no model."""
    return type(layer).__module__.startswith("keras.src.layers")


def _is_preprocessing(layer: keras.Layer) -> bool:
    """Whether it is one of Keras's layers that see data before that is normalized."""
    return type(layer).__module__.startswith("keras.src.layers.preprocessing")


def preprocessor_of(model: keras.Layer) -> keras.Layer | None:
    """That of a task of KerasHub, whose `fit` passes all data through `preprocess_samples`."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def preprocessing_layers(model: keras.Layer) -> list[keras.Layer]:
    layers = all_layers(model)
    of_tasks = [found for x in layers if isinstance(found := preprocessor_of(x), keras.Layer)]
    return [
        *filter(_is_preprocessing, layers),
        *(x for layer in of_tasks for x in all_layers(layer)),
    ]


def is_quantized(layer: keras.Layer) -> bool:
    return layer.quantization_mode in QUANTIZED


def method_that_runs(layer: keras.Layer) -> str:
    return "quantized_call" if layer.quantization_mode else "call"


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that `layer` made itself, not those of its children."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def draws(layer: keras.Layer) -> list[int]:
    """How often each of its own seed generators has been asked."""
    return [int(generator.state.numpy()[1]) for generator in layer._seed_generators]


def set_draws(layer: keras.Layer, counts: Iterable[int]) -> None:
    for generator, count in zip(layer._seed_generators, counts, strict=False):
        generator.state.assign([generator.state.numpy()[0], count])


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """Own weights that were created non-trainable, as opposed to frozen later."""
    return list(layer._non_trainable_variables)


def own_losses(layer: keras.Layer) -> list[Any]:
    """The very list of what `add_loss` was given in the latest call."""
    losses: list[Any] = layer._losses
    return losses


def copy_mask(source: Any, target: Any) -> None:
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(target, mask)


def logits_of(output: Any) -> Any:
    """What Keras's cross-entropies read in place of a softmax's or a sigmoid's output, or None."""
    is_of_op = tf.is_symbolic_tensor(output) and output.op.type in ("Sigmoid", "Softmax")
    return getattr(output, "_keras_logits", output.op.inputs[0] if is_of_op else None)


def call_context(arguments: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Brings back what the running layers hand down, such as `training` and a policy's type.

    No layer is the outermost in it, so none clears its added losses. The `arguments` get their
    masks back, which `MultiHeadAttention` takes off.
    """
    get, assign = global_state.get_global_attribute, global_state.set_global_attribute
    values = vars(get("current_call_ctx") or CallContext(None)) | {"entry_layer": None}
    scope = get("autocast_scope")
    tensors = filter(tf.is_tensor, keras.tree.flatten(arguments))
    masks = [(x, mask) for x in tensors if (mask := masking.get_keras_mask(x)) is not None]

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        own, before = CallContext(None), {x: get(x) for x in ("current_call_ctx", "autocast_scope")}
        vars(own).update(values)
        assign("current_call_ctx", own)
        assign("autocast_scope", scope)
        for tensor, mask in masks:
            masking.set_keras_mask(tensor, mask)
        try:
            yield
        finally:
            for name, value in before.items():
                assign(name, value)

    return again


def depends_on_training(layer: keras.Layer) -> bool:
    """Whether its `call` takes `training`, and does more with it than to hand it on."""
    is_container = isinstance(layer, keras.Sequential | keras.Function)
    is_plain = type(layer) in (keras.layers.Dense, keras.layers.EinsumDense)
    return bool(layer._call_has_training_arg) and not (is_container or is_plain)


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The layer or operation that made a symbolic tensor, and its inputs in that call."""
    operation, node_index, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[node_index].input_tensors)


def in_stateless_scope() -> bool:
    return bool(stateless_scope.in_stateless_scope())


def policy_like(layer: keras.Layer, name: str) -> keras.DTypePolicy:
    """The policy of this name, quantized as the layer is."""
    mode, separator, _ = own_policy(layer).name.rpartition("_from_")
    return keras.dtype_policies.get(mode + separator + name)
