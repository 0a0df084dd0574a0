"""A decoder like Llama, in plain Keras layers, which can also generate a token from a cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops


class Sizes(NamedTuple):
    width: int
    hidden: int
    heads: int
    key_heads: int

    @classmethod
    def of(cls, width: int) -> Sizes:
        return cls(width, width * 11 // 4, width // 64, width // 128)


class RmsNorm(layers.Layer):
    def build(self, shape: Any) -> None:
        self.scale = self.add_weight(shape[-1:], "ones", autocast=False)

    def call(self, x: Any) -> Any:
        x = ops.cast(x, "float32")
        x *= ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-6)
        return ops.cast(x * self.scale, self.compute_dtype)


def _rotated(x: Any, start: Any) -> Any:
    rates = np.float32(1e4 ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False))
    angles = ops.cast(ops.arange(x.shape[1]) + start, "float32")[:, None, None] * rates
    cos, sin = (ops.cast(f(angles), x.dtype) for f in (ops.cos, ops.sin))
    first, second = ops.split(x, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


class Block(layers.Layer):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, hidden, heads, key_heads = sizes
        self.query, self.key, self.value = (
            layers.EinsumDense("btm,mhd->bthd", (None, count, width // heads))
            for count in (heads, key_heads, key_heads)
        )
        self.out = layers.EinsumDense("bthd,hdm->btm", (None, width))
        self.gate, self.up, self.down = (
            layers.Dense(units, use_bias=False) for units in (hidden, hidden, width)
        )
        self.first_norm, self.second_norm = RmsNorm(), RmsNorm()

    @property
    def projections(self) -> list[layers.Layer]:
        return [self.query, self.key, self.value, self.out, self.gate, self.up, self.down]

    def build(self, shape: Any) -> None:
        pass

    def call(self, x: Any, cache: Any = None, start: Any = 0) -> Any:
        normal = self.first_norm(x)
        query, key = (_rotated(layer(normal), start) for layer in (self.query, self.key))
        pair = [key, self.value(normal)]
        if cache is not None:
            pair = [ops.slice_update(cache[i], [0, start, 0, 0], pair[i]) for i in (0, 1)]
        keys, values = (ops.repeat(x, query.shape[2] // key.shape[2], axis=2) for x in pair)
        scores = ops.einsum("bqhd,bkhd->bhqk", query, keys) / query.shape[-1] ** 0.5
        scores = ops.cast(scores, "float32")
        is_seen = ops.arange(keys.shape[1]) <= ops.arange(x.shape[1])[:, None] + start
        weights = ops.cast(ops.softmax(ops.where(is_seen, scores, -1e9)), x.dtype)
        x += self.out(ops.einsum("bhqk,bkhd->bqhd", weights, values))
        normal = self.second_norm(x)
        return x + self.down(ops.silu(self.gate(normal)) * self.up(normal)), pair


class Llama(keras.Model):
    def __init__(
        self,
        width: int | Sizes,
        depth: int,
        vocabulary: int,
        is_tied: bool = False,
        is_built: bool = True,
    ) -> None:
        super().__init__()
        sizes = width if isinstance(width, Sizes) else Sizes.of(width)
        self.embedding, self.norm = layers.Embedding(vocabulary, sizes.width), RmsNorm()
        self.blocks = [Block(sizes) for _ in range(depth)]
        self.head = None if is_tied else layers.Dense(vocabulary, use_bias=False)
        if is_built:
            self(np.zeros((1, 2), "int32"))

    def call(self, tokens: Any) -> Any:
        return self.with_caches(tokens, [None] * len(self.blocks), 0)[0]

    def with_caches(self, tokens: Any, caches: list[Any], start: Any) -> Any:
        x, updated = self.embedding(tokens), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, pair = block(x, cache=cache, start=start)
            updated.append(pair)
        if self.head is None:
            return ops.einsum("btm,wm->btw", self.norm(x), self.embedding.embeddings), updated
        return self.head(self.norm(x)), updated

    def enable_lora(self, rank: int) -> None:
        """On the queries and the values, as KerasHub does it."""
        self.trainable = False
        for layer in (layer for block in self.blocks for layer in (block.query, block.value)):
            layer.trainable = True
            layer.enable_lora(rank)
        for holder in (self, *self.blocks):
            holder._trainable = True  # the public setter would unfreeze all within
