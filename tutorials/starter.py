"""Trains your model on a folder of images, on one GPU or many. Repeat the command to resume."""

import argparse
import json
import os
import sys
import unicodedata
import zlib
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageOps

import tf_mixed

SIZE, BATCH, RATE = 64, 32, 1e-3  # an image's side in pixels; one GPU's batch and learning rate


def build_model(classes: int) -> keras.Model:
    """Put your own here: a float32 model, from pixels of 0 to 255 to a logit for each class."""
    body = [keras.layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32, 64)]
    head = [keras.layers.Flatten(), keras.layers.Dense(classes)]
    return keras.Sequential([keras.layers.Rescaling(1 / 255), *body, *head])


def pixels(path: Path) -> np.ndarray:
    try:
        if (image := ImageOps.exif_transpose(Image.open(path))).mode[0] in "IF":
            raise OSError("it has more than 8 bits a pixel")
        return np.array(image.convert("RGB").resize((SIZE, SIZE)))
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error}. Replace or remove it.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="holds a folder of images for each class")
parser.add_argument("--output", type=Path, default=Path("runs/starter"))
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

# A launcher starts one process, a "rank", for each GPU, and puts their number in one of these.
counts = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
rank, ranks = 0, max(int(os.environ.get(name, 1)) for name in counts)
if ranks > 1:
    import tf_mixed.horovod as hvd  # ours

    hvd.init()  # ours: joins the other ranks
    hvd.assert_all_joined()  # ours: raises if the launcher left each rank to train alone
    hvd.pin_gpu()  # ours: takes this rank's GPU
    rank = hvd.rank()  # ours

found = sorted(options.data.glob("[!.]*/[!.]*"))  # CLASS/FILE, and nothing hidden
files = [path for path in found if path.suffix.lower() in Image.registered_extensions()]
names = [unicodedata.normalize("NFC", path.parent.name).strip() for path in files]
classes, labels = np.unique(names, return_inverse=True)
if len(classes) < 2 or len(files) < 10 * ranks:
    sys.exit(f"{options.data} needs {10 * ranks} or more images, in folders such as cats and dogs.")
others = [index for index in range(len(files)) if index % 10]  # every tenth image validates
shares = others[rank::ranks][: len(others) // ranks], range(0, len(files), 10)[rank::ranks]
(x, y), test = ((np.stack([pixels(files[i]) for i in share]), labels[share]) for share in shares)

keras.utils.set_random_seed(0)
rate = RATE * ranks**0.5
model = tf_mixed.autocast(build_model(len(classes)), sample=pixels(files[0])[None])  # ours: float16
optimizer = tf_mixed.AdaptiveLossScaleOptimizer(keras.optimizers.Adam(rate))  # ours
callbacks = [guard := tf_mixed.OverflowGuard()]  # ours: stops and explains if steps keep failing
if ranks > 1:
    optimizer = hvd.DistributedOptimizer(optimizer)  # ours: averages the ranks' gradients
    callbacks += [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]  # ours: all start alike
    callbacks += [hvd.callbacks.MetricAverageCallback()]  # ours: scores over all ranks
    callbacks += [hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=2)]  # ours
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=True)
optimizer.build(model.trainable_weights)  # so that a resume can fill it

is_subclass = not isinstance(model, keras.Sequential | keras.Function)  # saved as weights alone
name = "model.weights.h5" if is_subclass else "model.keras"
saved, partial, record = (options.output / file for file in (name, f"partial-{name}", "run.json"))
inputs = str([names, ranks, *(zlib.crc32(path.read_bytes()) for path in [Path(__file__), *files])])
run = {"classes": classes.tolist(), "checksum": zlib.crc32(inputs.encode())}
if saved.exists():  # resume, unless the script or the data has changed
    if json.loads(record.read_bytes()) != run:
        sys.exit(f"{saved} is of another script, data or number of ranks. Choose another --output.")
    model.load_weights(saved)
elif rank == 0:
    options.output.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(run))
steps = optimizer.iterations.numpy() + optimizer.skipped_steps.numpy()
done = round(steps / np.ceil(len(x) / BATCH))  # epochs

if rank == 0:
    print(f"{len(files)} images of {len(classes)} classes. {done} epochs are done in {saved}.")
    # Saved under another name first, so that a kill leaves the last epoch's file whole.
    callbacks += [keras.callbacks.ModelCheckpoint(partial, save_weights_only=is_subclass)]
    callbacks += [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: partial.replace(saved))]
schedule = {"batch_size": BATCH, "initial_epoch": done, "epochs": options.epochs}
model.fit(x, y, validation_data=test, callbacks=callbacks, verbose=2 * (rank == 0), **schedule)
sys.exit(guard.message if guard.stopped else 0)
