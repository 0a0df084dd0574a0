"""KerasHub's patterns in plain Keras: a backbone, and a task with a preprocessor and a cache."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from benchmarks.zoo.llama import RmsNorm

WORDS, WIDTH, LENGTH = 128, 32, 8
TEXTS = ["one text", "and another", "a third", "the last"]


class Block(layers.Layer):
    def build(self, shape):
        policy = {"dtype": self.dtype_policy}
        self.query, self.value = (
            layers.EinsumDense("btm,mhd->bthd", (None, 2, 16), name=name, **policy)
            for name in ("query", "value")
        )
        self.out = layers.Dense(WIDTH, name="out", **policy)
        self.norm = RmsNorm(**policy)
        self.gain = self.add_weight((WIDTH,), "ones")
        for layer in (self.query, self.value, self.out, self.norm):
            layer.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        query, value = self.query(normal := self.norm(x)), self.value(normal)
        weights = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", query, value) / 4)
        mixed = ops.einsum("bhqk,bkhd->bqhd", weights, value)
        return x + self.out(ops.reshape(mixed, ops.shape(x))) * self.gain


@keras.saving.register_keras_serializable("tests")
class Backbone(keras.Model):
    """It makes its layers in another order than its graph has them."""

    def __init__(self, depth=2, dtype=None, is_tied=True, **kwargs):
        self.is_tied = is_tied  # its config lacks this
        self.blocks = [Block(dtype=dtype) for _ in range(depth)]
        self.embedding = layers.ReversibleEmbedding(
            WORDS, WIDTH, is_tied, dtype=dtype, name="embedding"
        )
        ids = keras.Input((None,), dtype="int32", name="ids")
        x = self.embedding(ids) * ops.cast(16.0, self.embedding.compute_dtype)
        for block in self.blocks:
            x = block(x)
        super().__init__({"ids": ids}, x, **kwargs)
        self.dtype_policy = dtype

    def get_config(self):
        return {"depth": len(self.blocks), "dtype": self.dtype_policy.name}

    def enable_lora(self, rank):
        for layer in self._flatten_layers(include_self=False):
            layer.trainable = False
        for layer in (layer for block in self.blocks for layer in (block.query, block.value)):
            layer.trainable = True
            layer.enable_lora(rank, b_initializer=keras.initializers.RandomNormal(seed=1))
            layer.lora_kernel_a.assign(
                keras.random.normal(layer.lora_kernel_a.shape, 0, 0.1, seed=2)
            )


@keras.saving.register_keras_serializable("tests")
class Preprocessor(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.built = True

    def __call__(self, texts):
        codes = tf.strings.unicode_decode(texts, "UTF-8").to_tensor(shape=(None, LENGTH + 1))
        return {"ids": codes[:, :-1]}, codes[:, 1:]


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    def __init__(self, backbone, preprocessor=None, **kwargs):
        self.backbone, self.preprocessor = backbone, preprocessor
        logits = backbone.embedding(backbone(backbone.input), reverse=True)
        super().__init__(backbone.input, logits, **kwargs)
        self.dtype_policy, self.generate_function = backbone.dtype_policy, None
        self.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def get_config(self):
        return {
            name: keras.layers.serialize(vars(self)[name]) for name in ("backbone", "preprocessor")
        }

    @classmethod
    def from_config(cls, config):
        load = keras.layers.deserialize
        return cls(**{k: load(v) if isinstance(v, dict) else v for k, v in config.items()})

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return self.preprocessor(x)

    def generate(self, ids):
        """It calls the layers itself, in a function that it keeps."""
        self.generate_function = self.generate_function or tf.function(self._logits)
        return self.generate_function(tf.constant(ids)).numpy()

    def _logits(self, ids):
        x = self.backbone.embedding(ids) * 16
        for block in self.backbone.blocks:
            x = block(x)
        return self.backbone.embedding(x, reverse=True)


def task(dtype="float32", like=None):
    """With the weights of `like`, if that is given."""
    model = Task(Backbone(dtype=dtype), Preprocessor())
    if like:
        model.set_weights(like.get_weights())
    return model


def data():
    x, y = Preprocessor()(tf.constant(TEXTS))
    return {"ids": np.array(x["ids"])}, np.array(y)
