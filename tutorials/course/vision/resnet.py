"""Residual networks, and the block that the dense models are built from too."""

from __future__ import annotations

import keras
import numpy as np
from keras import KerasTensor, layers

from course.batches import Arrays, Examples
from course.task import Task, classification
from course.vision import fashion


def convolution(x: KerasTensor, filters: int, stride: int = 1, size: int = 3) -> KerasTensor:
    x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def block(x: KerasTensor, filters: int, stride: int = 1) -> KerasTensor:
    keeps_shape = stride == 1 and x.shape[-1] == filters
    shortcut = x if keeps_shape else convolution(x, filters, stride, size=1)
    x = layers.ReLU()(convolution(x, filters, stride))
    return layers.ReLU()(layers.Add()([convolution(x, filters), shortcut]))


def stem(x: KerasTensor, filters: int) -> KerasTensor:
    return layers.ReLU()(convolution(x, filters, stride=2))


def _classifier(inputs: KerasTensor, features: KerasTensor, classes: int) -> keras.Model:
    pooled = layers.GlobalAveragePooling2D()(features)
    return keras.Model(inputs, layers.Dense(classes, dtype="float32", name="logits")(pooled))


def resnet8(shape: tuple[int, ...], classes: int) -> keras.Model:
    inputs = keras.Input(shape)
    return _classifier(inputs, block(block(block(stem(inputs, 16), 16), 32, 2), 64, 2), classes)


def resnet50(shape: tuple[int, ...], classes: int) -> keras.Model:
    backbone = keras.applications.ResNet50(include_top=False, weights=None, input_shape=shape)
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9
            if layer.name.endswith("_3_bn"):
                # Each block starts as the identity, which lets a large rate work from the start.
                layer.gamma.assign(keras.ops.zeros_like(layer.gamma))
    return _classifier(backbone.input, backbone.output, classes)


MODELS = {"resnet8": resnet8, "resnet50": resnet50}


def task(
    train: Examples, validation: Examples, shape: tuple[int, ...], classes: list[str], model: str
) -> Task:
    settings = {"model": model, "image shape": list(shape)}
    return classification(
        lambda: MODELS[model](shape, len(classes)), train, validation, classes, **settings
    )


def on_fashion_mnist(model: str = "resnet8") -> Task:
    data = fashion.load()
    # Keras's ResNet-50 takes no image under 32 pixels.
    margins = ((0, 0), *[(2, 2) if model == "resnet50" else (0, 0)] * 2)
    train = Arrays(np.pad(data.x_train, margins)[..., None], data.y_train)
    validation = Arrays(np.pad(data.x_test, margins)[..., None], data.y_test)
    return task(train, validation, train.x.shape[1:], fashion.CLASSES, model)
