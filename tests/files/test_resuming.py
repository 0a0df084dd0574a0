"""A run that is killed and resumed ends where the unbroken one does."""

import json
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.callbacks import BackupAndRestore, ModelCheckpoint

import tf_mixed
from tests.helpers import delicate, preempted, tools
from tests.helpers.preempted import OPTIMIZERS, built, fit
from tf_mixed.autocasting import marking

X, Y = preempted.data()


def compiled(weights, optimizer="sgd", seed=0, wrap=lambda optimizer: optimizer):
    (model := built(weights, seed)).compile(wrap(OPTIMIZERS[optimizer]()), "mse")
    return model


def assert_alike(model, other):
    assert [w.dtype for w in model.weights] == [w.dtype for w in other.weights]
    tools.assert_same(model.get_weights(), other.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 6)) for n in range(48)]
)
def test_a_run_that_is_killed_at_a_random_step(seed, tmp_path):
    weights, optimizer, step = preempted.drawn(seed)
    wrap = tools.Adaptive if seed % 5 % 2 else lambda optimizer: optimizer
    fit(compiled(weights, optimizer, 0, wrap), BackupAndRestore(tmp_path), killed_at=step)
    resumed = fit(compiled(weights, optimizer, 1, wrap), BackupAndRestore(tmp_path))
    assert resumed.history.epoch[0] == step // preempted.STEPS
    assert_alike(resumed, fit(compiled(weights, optimizer, 0, wrap)))


@pytest.fixture(scope="module", params=["float16 lora", "int4 lora"])
def saved(request, tmp_path_factory):
    """The kind of weights, a folder with the first epoch in each format, and the second's end."""
    folder, model = tmp_path_factory.mktemp("saved"), compiled(request.param, "adam")
    fit(model, ModelCheckpoint(folder / "model.keras"), epochs=1)
    model.save_weights(folder / "model.weights.h5")
    model.save_weights(folder / "shards.weights.json", max_shard_size=2e-5)
    tf.train.Checkpoint(model).write(folder / "checkpoint")
    return request.param, folder, model.get_weights(), fit(model, epochs=1)


def load(model, path):
    if path.suffix:
        model.load_weights(path)
    else:
        tf.train.Checkpoint(model).read(path).expect_partial()


FILES = ["model.keras", "model.weights.h5", "shards.weights.json", "checkpoint"]


@pytest.mark.xdist_group("saved")
@pytest.mark.parametrize("name", FILES)
def test_every_bit_loads_before_compile(saved, name):
    weights, folder, values, _ = saved
    load(model := built(weights, 1), folder / name)
    tools.assert_same(model.get_weights(), values)


@pytest.mark.xdist_group("saved")
@pytest.mark.parametrize("name", FILES[:2])
def test_training_goes_on_from_a_load_after_compile(saved, name):
    weights, folder, _, unbroken = saved
    load(model := compiled(weights, "adam", 1), folder / name)
    assert_alike(fit(model, epochs=1), unbroken)


@pytest.mark.parametrize("way", ["legacy", "set_weights"])
def test_every_bit_returns_without_our_part_of_a_file(way, tmp_path):
    model, other = fit(compiled("float16"), epochs=1), built("float16", 1)
    if way == "legacy":
        model.save(tmp_path / "model.h5")
        other.load_weights(tmp_path / "model.h5")
    else:
        other.set_weights(model.get_weights())
    assert_alike(other, model)


@pytest.mark.xdist_group("saved")
@pytest.mark.parametrize("change", ["rate", "class", "skip_mismatch"])
def test_the_optimizer_of_another_run_is_left_as_it_is(saved, change):
    weights, folder, _, _ = saved
    optimizer = keras.optimizers.Adadelta(1.0) if change == "class" else OPTIMIZERS["adam"]()
    optimizer.learning_rate = rate = 2**-17 if change == "rate" else optimizer.learning_rate.numpy()
    (model := built(weights, 1)).compile(optimizer, "mse")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(folder / "model.weights.h5", skip_mismatch=change == "skip_mismatch")
    assert not optimizer.built and optimizer.learning_rate.numpy() == rate


def test_a_rate_that_a_callback_has_set_is_restored(tmp_path):
    halving = keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)
    model = compiled("float32", "adam")
    for _ in range(2):
        fit(model, halving, epochs=1).save_weights(path := tmp_path / "model.weights.h5")
        saved = tools.values(model.optimizer.variables)
        (model := compiled("float32", "adam", 1)).load_weights(path)
        tools.assert_same(tools.values(model.optimizer.variables), saved)


def test_a_custom_loop_with_our_optimizer_keeps_its_adapters(tmp_path):
    model, other = (built("lora", seed, lambda model: model) for seed in (0, 1))
    weights = model.trainable_weights
    (optimizer := tools.Fixed(keras.optimizers.SGD(), 1)).scale_loss(tf.constant(1.0))
    optimizer.apply(list(map(tf.ones_like, weights)), weights)
    model.save_weights(path := tmp_path / f"{'long' * 60}.weights.h5")
    other.load_weights(path)
    assert_alike(other, model)


@pytest.mark.slow
def test_each_plain_optimizer_of_a_custom_step_goes_on(tmp_path):
    class InTurns(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = built("float16", cast=lambda model: model)
            self.first, self.last = OPTIMIZERS["adam"](), OPTIMIZERS["adam"]()
            self(X)
            tf_mixed.autocast(self).compile(None)

        def call(self, x):
            return self.net(x)

        def train_step(self, data):
            for optimizer, layer in zip((self.first, self.last), self.net.layers[::2], strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return {"loss": loss}

    fit(InTurns(), BackupAndRestore(tmp_path), killed_at=preempted.STEPS + 1)
    assert_alike(fit(InTurns(), BackupAndRestore(tmp_path)), fit(InTurns()))


def test_a_reader_without_us_finds_the_merged_kernel(tmp_path):
    model = fit(compiled("float16 lora"), epochs=1)
    model.save(path := tmp_path / "model.keras")
    program = f"""import sys, keras; sys.modules["tf_mixed"] = None
print(keras.saving.load_model({str(path)!r}).layers[0].kernel.numpy().tolist())"""
    result = tools.run([sys.executable, "-c", program])
    assert result.returncode == 0, result.stderr[-2000:]
    tools.assert_close(json.loads(result.stdout), model.layers[0].kernel, atol=1e-3)


def test_adapters_from_a_file_without_our_part_learn_again(tmp_path):
    plain = built("lora", cast=lambda model: model)
    plain.save_weights(path := tmp_path / "plain.weights.h5")
    (model := built("lora")).load_weights(path)
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="merged 1 LoRA adapters"):
        fit(model, epochs=1)
    assert model.layers[0].lora_kernel_b.numpy().any()


def test_a_layer_with_other_adapters_takes_the_merged_kernel(tmp_path):
    fit(model := compiled("lora"), epochs=1).save_weights(path := tmp_path / "lora.weights.h5")
    for rank, alpha in ((2, 8), (4, 2)):
        (other := built("float32", 1)).layers[0].enable_lora(rank, alpha)
        other.load_weights(path)
        tools.assert_close(other(X), model(X), atol=0.01)


def test_float32_weights_fill_frozen_layers_in_16_bits(tmp_path):
    (plain := built("float32", cast=lambda model: model)).save_weights(tmp_path / "a.weights.h5")
    (model := built("float16")).layers[0].trainable = False
    model.load_weights(tmp_path / "a.weights.h5")
    assert [layer.kernel.dtype for layer in model.layers[::2]] == ["float16", "float32"]
    tools.assert_same(model.layers[2].get_weights(), plain.layers[2].get_weights())
    model.layers[0].set_weights(built("float32", 1).layers[0].get_weights())
    model.layers[0].set_weights([w * np.float16(1.02) for w in model.layers[0].get_weights()])
    assert model.layers[0].kernel.dtype == "float16"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["step", "xla", "callback", "set_weights"])
def test_a_frozen_teacher_follows_as_in_float32(way, tmp_path):
    class Pair(keras.Model):
        def __init__(self, dtype):
            super().__init__()
            self.student, self.teacher = (layers.Dense(4, dtype=dtype) for _ in range(2))
            self(X)
            self.teacher.trainable = False
            kernel = np.float16(np.random.default_rng(0).normal(size=(16, 4)))
            for layer in self.layers:
                layer.kernel.assign(kernel)

        def call(self, x):
            return self.student(x) + 0 * self.teacher(x)

        def follow(self, *_, **__):
            pairs = zip(self.teacher.weights, self.student.weights, strict=True)
            if way == "set_weights":
                self.teacher.set_weights([0.99 * t.numpy() + 0.01 * s.numpy() for t, s in pairs])
            for teacher, student in pairs:
                teacher.assign(teacher + 0.01 * (student - teacher))

        def train_step(self, data):
            logs = super().train_step(data)
            return (way in ("step", "xla") and self.follow()) or logs

    def moved(model):
        start = np.float32(model.teacher.kernel.numpy())
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=way == "xla")
        following = keras.callbacks.LambdaCallback(on_train_batch_end=model.follow)
        fit(model, *[following] * (way not in ("step", "xla")))
        return [model.teacher.kernel.numpy() - start]

    model = tf_mixed.autocast(Pair("float16"))
    # NumPy rounds the first step's product to float16 before we see it.
    limit = 0.03 if way == "set_weights" else 0.002
    assert tools.worst_error(moved(model), moved(Pair("float32"))) < limit
    model.save_weights(tmp_path / "pair.weights.h5")
    (other := tf_mixed.autocast(Pair("float16"))).load_weights(tmp_path / "pair.weights.h5")
    assert_alike(other, model)


@pytest.mark.parametrize("name", ["model.weights.h5", "checkpoint"])
def test_a_product_that_was_moved_stays_so(name, tmp_path):
    model, x = delicate.waves()
    with pytest.warns(UserWarning, match="in float32 from now on"):
        tf_mixed.autocast(model, x)
    model.save_weights(tmp_path / "model.weights.h5")
    tf.train.Checkpoint(model).write(tmp_path / "checkpoint")
    load(other := tf_mixed.autocast(delicate.waves()[0]), tmp_path / name)
    assert len(marking.kept_products(other)) == len(marking.kept_products(model)) > 0
    tools.assert_same([other(x)], [model(x)])
    tf.train.Checkpoint(tf_mixed.autocast(model)).write(tmp_path / "anew")
    tf.train.Checkpoint(other := tf_mixed.autocast(other)).read(tmp_path / "anew")
    assert not marking.kept_products(other)


@pytest.mark.parametrize("weights", ["float32", "float16 lora"])
def test_load_model_goes_on_under_autocast(weights, tmp_path):
    model = built(weights, cast=lambda m: tf_mixed.autocast(m, keep_float32=m.layers[-1].name))
    model.compile(tools.Adaptive(keras.optimizers.Adam(0.01)), "mse")
    fit(model, ModelCheckpoint(path := tmp_path / "model.keras"), epochs=1)
    loaded = keras.saving.load_model(path)
    if not tools.IS_OLDER_KERAS:  # which gives the layers of a loaded `Sequential` other paths
        assert loaded.optimizer.layer_scales == model.optimizer.layer_scales
    assert [*loaded.optimizer.layer_scales.values()] == [*model.optimizer.layer_scales.values()]
    assert_alike(fit(loaded, epochs=1), fit(model, epochs=1))
    summaries = [tf_mixed.autocast_summary(x).replace("sequential/", "") for x in (loaded, model)]
    assert summaries[0].split() == summaries[1].split()
    if not tools.IS_OLDER_KERAS:
        assert tf_mixed.autocast_summary(loaded) == tf_mixed.autocast_summary(model)
    assert "is off" in tf_mixed.autocast_summary(keras.saving.load_model(path, compile=False))
    (plain := built(weights, cast=lambda m: m)).compile(tools.Adaptive(OPTIMIZERS["adam"]()), "mse")
    plain.load_weights(path)
    assert "is off" in tf_mixed.autocast_summary(plain)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_scales_of_float32_layers_are_shown_as_they_were_saved(policy, tmp_path):
    model = keras.Sequential([layers.Dense(4, dtype=policy), layers.Dense(4)])
    model.compile(optimizer := tools.Adaptive(keras.optimizers.SGD()), "mse")
    model.train_on_batch(X, Y)
    model.train_on_batch(X, Y, np.full(len(X), 1e36))
    assert optimizer.dynamic_scale.numpy() < 2**15
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert list(loaded.layer_scales.values()) == list(optimizer.layer_scales.values())


def test_a_later_format_is_refused(tmp_path):
    (model := built("float32")).save_weights(path := tmp_path / "model.weights.h5")
    with h5py.File(path, "a") as file:
        del file["tf_mixed/vars/record"]
        file["tf_mixed/vars/record"] = np.frombuffer(b'{"format_version": 2}', np.uint8)
    with pytest.raises(ValueError, match="Upgrade tf-mixed"):
        model.load_weights(path)
