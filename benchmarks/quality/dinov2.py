"""Has a `sample` choose the products of the pretrained DINOv2-small. It needs `make bert`.

.venv-bert/bin/python -m benchmarks.quality.dinov2
"""

from __future__ import annotations

import huggingface_hub
import keras_hub
import numpy as np
import tensorflow as tf
from sklearn import datasets

import tf_mixed
from benchmarks.common import measuring


def main() -> None:
    names = ["config.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download("facebook/dinov2-small", allow_patterns=names)
    model = keras_hub.models.Backbone.from_preset(folder, image_shape=(224, 224, 3))
    photos = tf.image.resize(np.stack(datasets.load_sample_images().images), (224, 224)).numpy()
    x = {"images": np.float32((photos / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])}
    exact = model(x)
    for sample in (None, x):
        tf_mixed.autocast(model, sample, products="all")  # as in a compiled step on a card
        error = measuring.worst_error([model(x)], [exact])
        count = tf_mixed.autocast_summary(model).splitlines()[-1]
        print(f"{'With' if sample else 'Without'} a sample, the output is {error:.2%} off. {count}")


if __name__ == "__main__":
    main()
