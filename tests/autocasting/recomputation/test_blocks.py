"""Which layers `recompute` stands for."""

import keras
import pytest
from keras import layers

import tf_mixed
from benchmarks.zoo.llama import Llama
from tests.helpers import tools
from tf_mixed.autocasting import marking
from tf_mixed.compat import keras_layers


class Holder(layers.Layer):
    def __init__(self, *parts, name=None):
        super().__init__(name=name)
        self.parts = list(parts) or [layers.Dense(4)]


class Expert(Holder):
    pass


def recomputed(model):
    found = keras_layers.all_layers(model)
    return [layer for layer in found if "recompute" in marking.choices_of(layer)]


def test_the_blocks_of_a_transformer_are_found():
    model = tf_mixed.autocast(Llama(128, 3, 10), recompute=True)
    assert set(recomputed(model)) == set(model.blocks)


def test_towers_are_entered_and_experts_are_not():
    towers = [Holder(*(Expert() for _ in range(3))) for _ in range(2)]
    model = tf_mixed.autocast(Holder(*towers), recompute=True)
    assert set(recomputed(model)) == {block for tower in towers for block in tower.parts}
    blocks = [Holder(*(Expert() for _ in range(8))) for _ in range(6)]
    assert set(recomputed(tf_mixed.autocast(Holder(*blocks), recompute=True))) == set(blocks)


@pytest.mark.parametrize("choice", ["one", ["one"], iter(["one"]), Expert, [Expert], "Expert"])
def test_names_and_classes(choice):
    model = Holder(block := Expert(name="one"), Holder())
    assert recomputed(tf_mixed.autocast(model, recompute=choice)) == [block]


def test_a_choice_lasts_until_a_call_for_the_same_model():
    backbone = tf_mixed.autocast(Holder(Expert(), Expert()), recompute=True)
    assert len(recomputed(tf_mixed.autocast(Holder(backbone)))) == 2
    assert not recomputed(tf_mixed.autocast(backbone))


@pytest.mark.parametrize(
    ("choice", "error", "text"),
    [
        (True, ValueError, "finds no repeated blocks"),
        ("missing", ValueError, "`recompute` names 'missing'"),
        (Expert, ValueError, "matches no layer"),
        (2, TypeError, "must be True, False, or layers"),
    ],
)
def test_a_choice_of_nothing_is_an_error(choice, error, text):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(4)])
    with pytest.raises(error, match=text):
        tf_mixed.autocast(model, recompute=choice)
    assert not marking.is_on(model)


def test_a_loaded_model_recomputes_again(tmp_path):
    blocks = [keras.Sequential([layers.Dense(4)], name=name) for name in "ab"]
    model = tf_mixed.autocast(keras.Sequential([keras.Input((4,)), *blocks]), recompute=True)
    model.compile(tools.Dynamic(keras.optimizers.SGD()), "mse")
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert {layer.name for layer in recomputed(loaded)} == {"a", "b"}
