"""LoRA on pretrained models, with their frozen weights in each format.

.venv-bert/bin/python -m benchmarks.quality.large smollm2 distilgpt2 vit [--methods ...]
.venv/bin/python -m benchmarks.quality.large t5

It runs eagerly, with every float16 product summed in float32, as a card does.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import sklearn.datasets
import tensorflow as tf

import tf_mixed
from benchmarks.common import measuring, timing
from tf_mixed import floats
from tf_mixed.compat import keras_layers, patches
from tutorials import flan_t5

# The policy under which the model is loaded.
METHODS = {
    "float32": "float32",
    "stock": "mixed_float16",
    "float16": "float16",
    "autocast": "float32",
    "autocast-float16": "float16",
    "autocast-int8": "float16",
    "autocast-int8-inputs": "float16",  # Keras's default, which also rounds each layer's inputs
}
_STEPS, _RANK, _T5 = 5, 8, "google/flan-t5-small"
_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Task(NamedTuple):
    model: keras.Model
    x: Any
    y: Any
    loss: Callable[[Any, Any], Any] = _ENTROPY


def _language_model(name: str, policy: str) -> Task:
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset(f"hf://{name}", dtype=policy)
    rows, length = 2, 48
    text = " ".join(text.removeprefix(flan_t5.PROMPT) for text, _ in flan_t5.fortunes()[:200])
    ids = np.int32(model.preprocessor.tokenizer(text))[: rows * (length + 1)].reshape(rows, -1)
    x = {"padding_mask": np.ones((rows, length), "int32"), "token_ids": ids[:, :-1]}
    return Task(model, x, ids[:, 1:])


def _vit(policy: str) -> Task:
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(
        "hf://google/vit-base-patch16-224", dtype=policy
    )
    keras.utils.set_random_seed(0)
    head = keras.layers.Dense(2, dtype="float32", name="head")
    model = keras.Model(backbone.input, head(backbone(backbone.input)[:, 0]))
    photos = tf.image.resize(np.stack(sklearn.datasets.load_sample_images().images), (224, 224))
    labels = np.arange(2)
    return Task(model, photos.numpy() / 127.5 - 1, labels)


def t5(policy: str) -> Task:
    x, y = flan_t5.encoded(flan_t5.fortunes()[:4], _T5, 48)
    model = measuring.build(lambda: flan_t5.t5(x[0].shape[1], y.shape[1]), policy)
    keras.mixed_precision.set_global_policy("float32")
    flan_t5.load_weights(model, _T5)
    return Task(model, x, y, flan_t5.token_loss)


MODELS: dict[str, Callable[[str], Task]] = {
    "smollm2": functools.partial(_language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilgpt2": functools.partial(_language_model, "distilbert/distilgpt2"),
    "vit": _vit,
    "t5": t5,
}


def with_adapters(model: keras.Model) -> None:
    """On the queries and the values. They start alike, and away from zero."""
    layers = keras_layers.all_layers(model)
    random = np.random.default_rng(0)
    for weight in model.weights:
        weight.trainable = weight.path.startswith("head/")
    for layer in (x for x in layers if x.name in ("q", "v", "query", "value")):
        layer.enable_lora(_RANK)
        a, b = layer.lora_kernel_a, layer.lora_kernel_b
        a.assign(random.normal(0, a.shape[0] ** -0.5, a.shape))
        b.assign(random.normal(0, 1e-3, b.shape))


def prepared(name: str, method: str) -> Task:
    task = MODELS[name](METHODS[method])
    if method.startswith("autocast"):
        tf_mixed.autocast(task.model)
    if "int8" in method:
        only_weights = {} if method.endswith("inputs") else {"activation_quantizer": None}
        kinds = (keras.layers.Dense, keras.layers.EinsumDense)
        for layer in keras_layers.all_layers(task.model):
            if isinstance(layer, kinds) and "head" not in layer.name:
                layer.quantize(config=keras.quantizers.Int8QuantizationConfig(**only_weights))
    with_adapters(task.model)
    return task


def gradients(task: Task) -> tuple[float, list[np.ndarray]]:
    """Stock gets the scale at which its optimizer would settle."""
    model, x, y, loss_of = task
    with tf.GradientTape(persistent=True) as tape:
        outputs = model(keras.tree.map_structure(tf.constant, x))
        loss = tf.reduce_mean(loss_of(tf.constant(y), floats.widened(outputs)))
    is_narrow = any(x.compute_dtype == "float16" for x in keras_layers.all_layers(model))
    for scale in 2.0 ** np.arange(15, -8, -2) if is_narrow else [1.0]:
        found = tape.gradient(loss, model.trainable_weights, tf.constant(scale, tf.float32))
        if tf_mixed.all_finite(found) or not np.isfinite(loss):
            break
    return float(loss), [np.float32(g) / np.float32(scale) for g in found]


def _sum_as_a_card() -> None:
    def wrap(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        @functools.wraps(function)
        def widened(*args: Any, **kwargs: Any) -> tf.Tensor:
            def is_half(item: Any) -> bool:
                return tf.is_tensor(item) and item.dtype == tf.float16

            if not any(map(is_half, tf.nest.flatten((args, kwargs)))):
                return function(*args, **kwargs)
            args, kwargs = tf.nest.map_structure(
                lambda x: tf.cast(x, tf.float32) if is_half(x) else x, (args, kwargs)
            )
            return tf.cast(function(*args, **kwargs), tf.float16)

        return widened

    for op_type in ("BatchMatMulV2", "Conv2D", "Einsum", "MatMul"):
        for owner, name in patches.places_of(op_type):
            setattr(owner, name, wrap(getattr(owner, name)))


def compare(name: str, methods: list[str]) -> None:
    rows, exact = [], []
    for method in dict.fromkeys(["float32", *methods]):
        task, optimizer = prepared(name, method), keras.optimizers.Adam(1e-4)
        first, found = gradients(task)
        exact = exact or found
        errors = [measuring.worst_error([g], [e]) for g, e in zip(found, exact, strict=True)]
        last = first
        for _ in range(_STEPS if np.isfinite(first) else 0):
            optimizer.apply(found, task.model.trainable_weights)
            last, found = gradients(task)
        size = sum(w.shape.num_elements() * w.value.dtype.size for w in task.model.weights)
        cells = [f"{first:.4f}", f"{last:.4f}", f"{np.median(errors):.2%}", f"{max(errors):.2%}"]
        rows.append([method, *cells, f"{size / 1e6:.0f}"])
        keras.backend.clear_session()
    columns = ["first loss", f"after {_STEPS} steps", "median error", "worst error", "weights, MB"]
    timing.table([name, *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    _sum_as_a_card()
    for name in options.models:
        compare(name, options.methods)


if __name__ == "__main__":
    main()
