"""A product's type follows from the product and its layer, and not from who wrote the layer."""

import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models


@pytest.mark.parametrize("module", ["my_grad", "tf_mixed.mine", "linalg", "tensorflow_probability"])
def test_the_name_of_the_model_s_module_does_not_matter(module):
    exec("def square(x): return tf.matmul(x, x)", names := {"__name__": module, "tf": tf})
    layer = tf_mixed.autocast(layers.Lambda(names["square"], (8,)))
    layer(models.normal(8, 8))
    assert "1 of 1 products run in float16" in tf_mixed.autocast_summary(layer)
