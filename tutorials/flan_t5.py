"""Fine-tunes the pretrained flan-t5-small in float16, which Keras's `mixed_float16` gets wrong.

It learns to name the topic of a text. This file stands alone, and the lines that use tf_mixed are
marked "ours".
"""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import keras
import numpy as np
import safetensors.numpy
import tokenizers
from keras import layers, ops

import tf_mixed

WIDTH, HEADS, HEAD_WIDTH, HIDDEN, DEPTH, WORDS = 512, 6, 64, 1024, 8, 32128
BUCKETS, FARTHEST = 32, 128
TOPICS = {"computers": "computers", "law": "law", "food": "food", "startrek": "Star Trek"}
PROMPT = "Is this text about computers, law, food or Star Trek? "


def dense(units: int, name: str) -> keras.Layer:
    return layers.Dense(units, use_bias=False, name=name)


def norm(name: str = "layer_norm") -> keras.Layer:
    return layers.RMSNormalization(epsilon=1e-6, name=name)


class Attention(keras.Layer):
    """A residual step. It attends to `memory`, or else to its own input."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.q, self.k, self.v = (dense(HEADS * HEAD_WIDTH, name) for name in "qkv")
        self.o, self.norm = dense(WIDTH, "o"), norm()

    def call(self, x: Any, bias: Any, memory: Any = None) -> Any:
        def heads(t: Any) -> Any:
            return ops.reshape(t, (-1, t.shape[1], HEADS, HEAD_WIDTH))

        normal = self.norm(x)
        source = normal if memory is None else memory
        scores = ops.einsum("bqhd,bkhd->bhqk", heads(self.q(normal)), heads(self.k(source)))
        mixed = ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores + bias), heads(self.v(source)))
        return x + self.o(ops.reshape(mixed, (-1, x.shape[1], HEADS * HEAD_WIDTH)))


class FeedForward(keras.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gate, self.up = dense(HIDDEN, "wi_0"), dense(HIDDEN, "wi_1")
        self.down, self.norm = dense(WIDTH, "wo"), norm()

    def call(self, x: Any) -> Any:
        normal = self.norm(x)
        return x + self.down(ops.gelu(self.gate(normal)) * self.up(normal))


class PositionBias(keras.Layer):
    """What each head adds to a score, by the distance from the query to the key."""

    def __init__(self, causal: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.causal = causal
        self.table = self.add_weight((BUCKETS, HEADS), name="table")

    def call(self, ids: Any) -> Any:
        ahead = np.arange(ids.shape[1]) - np.arange(ids.shape[1])[:, None]
        count = BUCKETS if self.causal else BUCKETS // 2
        # Near distances have a bucket each. The buckets of the others grow geometrically.
        near, distance = count // 2, np.abs(ahead)
        far = np.log(np.maximum(distance, near) / near) / math.log(FARTHEST / near) * near
        buckets = np.minimum(np.minimum(distance, near) + far.astype(int), count - 1)
        buckets += 0 if self.causal else count * (ahead > 0)
        bias = ops.transpose(ops.take(self.table, buckets, axis=0), (2, 0, 1))[None]
        return ops.where(ahead > 0, -1e4, bias) if self.causal else bias


def t5(text_length: int, answer_length: int, depth: int = DEPTH) -> keras.Model:
    """An ordinary Keras model, from a text and the answer so far to the next token's logits."""
    text, answer = (keras.Input((n,), dtype="int32") for n in (text_length, answer_length))
    embed = layers.Embedding(WORDS, WIDTH, name="shared")
    padding = ops.cast(ops.equal(text, 0), embed.compute_dtype)[:, None, None, :] * -1e4

    x, bias = embed(text), PositionBias(False, name="encoder.positions")(text) + padding
    for i in range(depth):
        x = Attention(name=f"encoder.block.{i}.layer.0.SelfAttention")(x, bias)
        x = FeedForward(name=f"encoder.block.{i}.layer.1.DenseReluDense")(x)
    memory = norm("encoder.final_layer_norm")(x)

    x, bias = embed(answer), PositionBias(True, name="decoder.positions")(answer)
    for i in range(depth):
        x = Attention(name=f"decoder.block.{i}.layer.0.SelfAttention")(x, bias)
        x = Attention(name=f"decoder.block.{i}.layer.1.EncDecAttention")(x, padding, memory)
        x = FeedForward(name=f"decoder.block.{i}.layer.2.DenseReluDense")(x)
    logits = dense(WORDS, "lm_head")(norm("decoder.final_layer_norm")(x))
    return keras.Model((text, answer), logits)


def pretrained_file(source: str, name: str) -> str:
    """`source` is a folder, or the name of a model at Hugging Face."""
    is_local = Path(source).is_dir()
    return str(Path(source, name)) if is_local else huggingface_hub.hf_hub_download(source, name)


def load_weights(model: keras.Model, source: str) -> None:
    arrays = safetensors.numpy.load_file(pretrained_file(source, "model.safetensors"))
    table = "block.0.layer.0.SelfAttention.relative_attention_bias"
    for weight in model.weights:
        name = ".".join(weight.path.split("/")[:-1]).replace("positions", table)
        if name.endswith(".layer_norm"):  # the file has it beside its step, not in it
            name = name.rsplit(".", 2)[0] + ".layer_norm"
        array = arrays[f"{name}.weight"]
        weight.assign(array.T if weight.name == "kernel" else array)


def fortunes() -> list[tuple[str, str]]:
    """Texts with their topics, as many of each, from Debian's `fortunes`."""
    folder = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
    if not all((folder / name).is_file() for name in TOPICS):
        raise SystemExit(f"{folder} lacks the texts. Install Debian's `fortunes`, or set FORTUNES.")
    files = [(folder / name).read_text(encoding="utf-8").split("\n%\n")[:-1] for name in TOPICS]
    return [
        (PROMPT + " ".join(text.split()), topic)
        for texts in zip(*files, strict=False)
        for text, topic in zip(texts, TOPICS.values(), strict=True)
    ]


def encoded(pairs: list[tuple[str, str]], source: str, length: int) -> tuple[Any, np.ndarray]:
    """The model's inputs, and its targets. The id 0 pads, and starts each answer."""
    tokenizer = tokenizers.Tokenizer.from_file(pretrained_file(source, "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(pad_id=0)
    texts, targets = (
        np.array([row.ids for row in tokenizer.encode_batch(list(column))], "int32")
        for column in zip(*pairs, strict=True)
    )
    return (texts, np.pad(targets[:, :-1], [(0, 0), (1, 0)])), targets


def token_loss(targets: Any, logits: Any) -> Any:
    each = ops.sparse_categorical_crossentropy(targets, logits, from_logits=True)
    counts = ops.cast(targets != 0, each.dtype)
    return ops.sum(each * counts, axis=-1) / ops.sum(counts, axis=-1)


def exact_match(targets: Any, logits: Any) -> Any:
    """Whether greedy decoding would give the whole answer."""
    targets = ops.cast(targets, "int32")
    return ops.all((ops.argmax(logits, axis=-1) == targets) | (targets == 0), axis=-1)


def split(x: Any, y: np.ndarray) -> Any:
    """The training data, and the last fifth for validation."""

    def part(rows: slice) -> Any:
        return keras.tree.map_structure(lambda array: array[rows], (x, y))

    return part(slice(len(y) * 4 // 5)), part(slice(len(y) * 4 // 5, None))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="google/flan-t5-small", help="a name or a folder")
    parser.add_argument("--length", type=int, default=48, help="the most tokens of a text")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("runs/flan_t5"))
    options = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)
    options.output.mkdir(parents=True, exist_ok=True)

    (x, y), validation = split(*encoded(fortunes(), options.pretrained, options.length))
    model = t5(x[0].shape[1], y.shape[1])
    load_weights(model, options.pretrained)

    model = tf_mixed.autocast(model, sample=x)  # ours
    print(tf_mixed.autocast_summary(model).splitlines()[-1])  # ours
    model.compile(keras.optimizers.Adam(3e-4), token_loss, metrics=[exact_match], jit_compile=True)

    print("Before:", model.evaluate(*validation, batch_size=16, verbose=0, return_dict=True))
    model.fit(x, y, batch_size=16, epochs=options.epochs, verbose=2)
    print("After:", model.evaluate(*validation, batch_size=16, verbose=0, return_dict=True))
    # A new model around the same layers, so that the file holds no optimizer.
    keras.Model(model.input, model.output).save_weights(options.output / "model.weights.h5")


if __name__ == "__main__":
    main()
