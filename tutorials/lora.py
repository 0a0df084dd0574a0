"""Fine-tunes a pretrained language model on your texts with LoRA, on one GPU or many.

The frozen weights stay in 16 bits or fewer, so a large model fits a small card. Repeat the command
to resume. This file stands alone, and the lines that use tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import tf_mixed

# A launcher starts one process, a "rank", for each GPU, and puts their number in one of these.
RANK_COUNTS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
ADAPTERS = "adapters.lora.h5"
QUANTIZED = {
    "int8": keras.quantizers.Int8QuantizationConfig,
    "int4": keras.quantizers.Int4QuantizationConfig,
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("texts", type=Path, nargs="+", help="UTF-8 files, with an empty line between two texts")
    add("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--weights", choices=("float16", "float32", "int8", "int4"), default="float16")
    add("--recompute", action="store_true", help="for long texts: less memory, and more time")
    add("--prompt", help="to go on from. The default is the start of the first text.")
    add("--length", type=int, default=1024, help="the most tokens of a text")
    add("--batch-size", type=int, default=4, help="of one rank")
    add("--epochs", type=int, default=1)
    add("--learning-rate", type=float, default=5e-4)
    add("--lora-rank", type=int, default=8)
    add("--output", type=Path, default=Path("runs/lora"))
    return parser.parse_args(arguments)


def read_texts(path: Path) -> list[str]:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path} cannot be read: {error}. Pass a text file that is saved as UTF-8.")
    if "\0" in content:
        sys.exit(f"{path} holds null bytes, as UTF-16 does. Save it as UTF-8.")
    return [text.strip() for text in re.split(r"\n\s*\n", content) if text.strip()]


def load(preset: str, weights: str, recompute: bool) -> keras.Model:
    """The model with its preprocessor, so that it takes and returns strings."""
    dtype = "float32" if weights == "float32" else "float16"
    model = keras_hub.models.CausalLM.from_preset(preset, dtype=dtype)
    tf_mixed.autocast(model, recompute=recompute)  # ours: float32's range, on the stored weights
    if weights in QUANTIZED:  # by default, Keras would also round the inputs of an int8 layer
        dense = (keras.layers.Dense, keras.layers.EinsumDense)
        config = QUANTIZED[weights](activation_quantizer=None)
        model.quantize(config=config, filters=lambda layer: isinstance(layer, dense))
    return model


def shares(texts: list[str], rank: int, ranks: int, batch_size: int) -> tuple[Any, Any]:
    """This rank's texts for training, in whole batches, and its part of every tenth, held out."""
    if len(texts) < (fewest := max(10, 2 * batch_size) * ranks):
        sys.exit(
            f"There are {len(texts)} texts, and {fewest} are needed. Part them by empty lines."
        )
    shuffled = np.random.default_rng(0).permutation(np.array(texts, object))
    held_out, others = np.split(shuffled, [len(texts) // 10])
    count = len(others) // (ranks * batch_size) * batch_size
    return list(others[rank::ranks][:count]), list(held_out[rank::ranks])


def claim(options: argparse.Namespace, texts: list[str], is_writer: bool) -> None:
    """Refuses an `--output` that holds another run. The other options may change."""
    names = ("preset", "weights", "length", "batch_size", "learning_rate", "lora_rank")
    run = {"format": 1, "texts": zlib.crc32(json.dumps(texts).encode())}
    run |= {name: getattr(options, name) for name in names}
    record = options.output / "run.json"
    if (options.output / "backup").exists() or (options.output / ADAPTERS).exists():
        earlier = json.loads(record.read_bytes()) if record.exists() else {}
        if differing := [name for name in run if earlier.get(name) != run[name]]:
            kind = f"a run that differs in {differing}" if earlier else "an earlier run"
            sys.exit(f"{options.output} holds {kind}. Choose another --output.")
    elif is_writer:
        options.output.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(run))


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    texts = [text for path in options.texts for text in read_texts(path)]

    rank, ranks = 0, max(int(os.environ.get(name, 1)) for name in RANK_COUNTS)
    if ranks > 1:
        import tf_mixed.horovod as hvd  # ours

        hvd.init()  # ours: joins the other ranks
        hvd.assert_all_joined()  # ours: raises if the launcher left each rank to train alone
        hvd.pin_gpu()  # ours: takes this rank's GPU
        rank = hvd.rank()  # ours
    say = print if rank == 0 else lambda *_: None
    train, held_out = shares(texts, rank, ranks, options.batch_size)
    claim(options, texts, rank == 0)

    keras.utils.set_random_seed(rank)
    model = load(options.preset, options.weights, options.recompute)
    model.backbone.enable_lora(options.lora_rank)  # freezes all else
    if not model.trainable_weights:
        sys.exit("KerasHub finds no layer for LoRA. Give `enable_lora` its `target_layer_names`.")
    lengths = np.array([len(ids) for ids in model.preprocessor.tokenizer(texts)])
    # Every text is padded to one length, with room for a first and a last token. Tensor cores
    # want a multiple of 8.
    model.preprocessor.sequence_length = min(options.length, 8 * math.ceil((lengths.max() + 2) / 8))
    say(f"{len(texts)} texts, of which {np.sum(lengths >= options.length)} are cut at --length.")

    optimizer = keras.optimizers.Adam(rate := options.learning_rate * ranks**0.5)
    scoring, callbacks = [], [guard := tf_mixed.OverflowGuard()]  # ours: explains failing steps
    callbacks += [keras.callbacks.LearningRateScheduler(lambda _: rate)]  # it follows the ranks
    if rank == 0:  # after a resume, any other ranks get its epoch and its weights
        backup = options.output / "backup"
        callbacks += [keras.callbacks.BackupAndRestore(backup, delete_checkpoint=False)]
    if ranks > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours: averages the ranks' gradients
        scoring += [hvd.callbacks.MetricAverageCallback()]  # ours: scores over all ranks
    # On a CPU, compiling a deep model takes longer than a short run does.
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    model.compile(optimizer, sampler="greedy", jit_compile=has_gpu, run_eagerly=not has_gpu)

    def report(title: str) -> None:
        how = {"batch_size": options.batch_size, "callbacks": scoring, "verbose": 0}
        say(f"{title}, the held-out loss is {model.evaluate(held_out, **how)[0]:.4f}.")
        prompt = options.prompt or " ".join(texts[0].split()[:4])
        say(model.generate(prompt, max_length=len(model.preprocessor.tokenizer(prompt)) + 16))

    report("Before")
    how = {"batch_size": options.batch_size, "epochs": options.epochs, "verbose": 2 * (rank == 0)}
    model.fit(train, callbacks=[*scoring, *callbacks], shuffle=False, **how)
    if guard.stopped:
        sys.exit(guard.message)
    if rank == 0:
        model.backbone.save_lora_weights(draft := options.output / f"partial-{ADAPTERS}")
        draft.replace(options.output / ADAPTERS)
    report("After")


if __name__ == "__main__":
    main()
