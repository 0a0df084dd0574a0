"""Exports LoRA steps on long texts, with the sizes of real Llamas and made-up weights.

python -m benchmarks.counts.long_texts FOLDER                  the steps that `make counts` holds
python -m benchmarks.counts.long_texts FOLDER --size 8B --weights int4 --length 4096 --depth 32
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import keras
import tensorflow as tf

import tf_mixed
from benchmarks.counts import export
from benchmarks.zoo.llama import Block, Llama, Sizes


class Architecture(NamedTuple):
    sizes: Sizes
    depth: int
    words: int
    is_tied: bool  # whether the embedding also computes the logits


# The first three are Llama 3.2 1B and 3B, and Llama 3.1 8B.
ARCHITECTURES = {
    "1B": Architecture(Sizes(2048, 8192, 32, 8), 16, 128_256, True),
    "3B": Architecture(Sizes(3072, 8192, 24, 8), 28, 128_256, True),
    "8B": Architecture(Sizes(4096, 14336, 32, 8), 32, 128_256, False),
    "small": Architecture(Sizes.of(2048), 4, 32_000, False),
}
WEIGHTS = ("float16", "int8", "int4")
_METHODS = ("float16+remat", "autocast+remat", "autocast+recompute")


def made_up(architecture: Architecture, weights: str) -> Llama:
    """All its weights are zero. Its tables are float16, and its layers are built as `weights`."""
    sizes, depth, words, is_tied = architecture
    keras.mixed_precision.set_global_policy("float16")
    zeros = lambda _, shape, dtype=None: tf.zeros(shape, dtype)  # noqa: E731
    with (
        mock.patch.object(keras.initializers.VarianceScaling, "__call__", zeros),
        mock.patch.object(keras.initializers.RandomUniform, "__call__", zeros),
    ):
        model = Llama(sizes, depth, words, is_tied, is_built=False)
        for block in model.blocks if weights != "float16" else ():
            _build_as(block, weights)
        model(keras.Input((2,), dtype="int32"))
    model.enable_lora(8)
    return model


def _build_as(block: Block, weights: str) -> None:
    block.dtype_policy = source = "float32" if weights == "int8" else "float16"  # as Keras insists
    config = getattr(keras.quantizers, f"{weights.title()}QuantizationConfig")
    for layer in block.projections:
        layer.quantization_config = config(activation_quantizer=None)
        layer.dtype_policy = f"{weights.replace('4', '4/128')}_from_{source}"


def _in_remat(call: Any, x: tf.Tensor, **_: Any) -> Any:
    return keras.remat(lambda x: call(x)[0])(x), None


def step(architecture: Architecture, weights: str, length: int, method: str) -> dict[str, Any]:
    """`method` is "float16" for Keras's policy or "autocast", with a form after a plus sign."""
    model, (method, _, form) = made_up(architecture, weights), method.partition("+")
    optimizer = keras.optimizers.Adam(1e-4)
    for block in model.blocks if form == "remat" else ():
        block.call = functools.partial(_in_remat, block.call)
    if method == "autocast":
        tf_mixed.autocast(model, recompute=form in ("recompute", "float32"))
    else:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)
    tokens = tf.zeros((1, length), tf.int32)
    return export.without_values(model, (tokens, tokens), form * (form == "float32"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=ARCHITECTURES, default="small")
    parser.add_argument("--weights", choices=WEIGHTS, default="float16")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--words", type=int)
    parser.add_argument("--methods", nargs="+", default=_METHODS)
    options = parser.parse_args(arguments)
    chosen = ARCHITECTURES[options.size]
    chosen = chosen._replace(
        depth=options.depth or chosen.depth, words=options.words or chosen.words
    )
    for method in options.methods:
        export.write(step(chosen, options.weights, options.length, method), options.folder, method)


if __name__ == "__main__":
    main()
