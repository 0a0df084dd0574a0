"""Trains your model on a folder of images, on one GPU or many. Repeat the command to resume."""

import argparse
import contextlib
import json
import math
import os
import sys
import unicodedata
import zlib
from pathlib import Path
from typing import Any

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


def is_image(path: Path) -> bool:
    """Pillow also knows formats that it can only write, as PDF, or only recognize."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    return kind in (*Image.OPEN, "MPO") and kind not in ("BUFR", "GRIB", "HDF5", "MPEG")


def pixels(path: Path) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode[0] not in "IF":
        return np.array(image.convert("RGB").resize((SIZE, SIZE)))
    values = np.array(image, "float32")
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("it has more than 16 bits a pixel, so its range is not known")
    gray = Image.fromarray(values / 257).resize((SIZE, SIZE))  # 65535 becomes 255, unrounded
    return np.dstack([np.array(gray).clip(0, 255)] * 3)


def read(paths: list[Path]) -> tuple[list[np.ndarray], list[str]]:
    """The images, and a line for each one that cannot be read."""
    images, faults = [], []
    for path in paths:
        try:
            images.append(pixels(path))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            faults.append(f"{path} cannot be read: {error}.")
    return images, faults


def checksum(*parts: Any) -> int:
    return zlib.crc32(str(list(parts)).encode())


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

# The data. Each rank reads its own share.
files = list(filter(is_image, sorted(options.data.glob("[!.]*/[!.]*"))))  # CLASS/FILE, none hidden
names = [unicodedata.normalize("NFC", path.parent.name).strip() for path in files]
classes, labels = np.unique(names, return_inverse=True)
if len(classes) < 2 or len(files) < 10 * ranks:
    sys.exit(f"{options.data} needs {10 * ranks} or more images, in folders such as cats and dogs.")
others = [index for index in range(len(files)) if index % 10]  # every tenth image validates
training, held_out = others[rank::ranks], list(range(0, len(files), 10))[rank::ranks]
images, faults = read([files[index] for index in training + held_out])
if ranks > 1:
    faults = [fault for theirs in hvd.allgather_object(faults) for fault in theirs]  # ours
if faults:
    sys.exit("\n".join([*sorted(faults), "Replace or remove these files."]) if rank == 0 else 1)
count = len(others) // ranks  # so that all ranks take as many steps
x, y = np.stack(images[:count]), labels[training[:count]]
test = np.stack(images[len(training) :]), labels[held_out]
del images

# The model. The ranks draw different dropout masks, and `fit` gives them the same weights.
keras.utils.set_random_seed(rank)
rate = RATE * ranks**0.5
model = tf_mixed.autocast(build_model(len(classes)), sample=x[:1])  # ours: float16
optimizer = tf_mixed.AdaptiveLossScaleOptimizer(keras.optimizers.Adam(rate))  # ours
callbacks = [guard := tf_mixed.OverflowGuard()]  # ours: stops and explains if steps keep failing
if ranks > 1:
    optimizer = hvd.DistributedOptimizer(optimizer)  # ours: averages the ranks' gradients
    callbacks += [hvd.callbacks.MetricAverageCallback()]  # ours: scores over all ranks
    callbacks += [hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=2)]  # ours
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=True)

# Resume, unless the script or the data has changed.
is_subclass = not isinstance(model, keras.Sequential | keras.Function)  # saved as weights alone
name = "model.weights.h5" if is_subclass else "model.keras"
saved, record = options.output / name, options.output / "run.json"
script, *sums = (zlib.crc32(path.read_bytes()) for path in [Path(__file__), *files])
steps = done = 0  # `done` counts epochs
if saved.exists():
    run = json.loads(record.read_bytes())
    with contextlib.suppress(ImportError):  # a copy of this file has no need of it
        from starter_upgrade import upgraded

        run = upgraded(run, names, sums, script)
    if run["checksum"] != checksum(names, script, *sums):
        sys.exit(f"{saved} is of another script, data or both. Choose another --output.")
    model.load_weights(saved)
    steps = int(optimizer.iterations.numpy() + optimizer.skipped_steps.numpy())
    first_step, first_epoch, steps_per_epoch = run["since"]  # of the latest launch
    if ranks != run["ranks"] or steps == first_step:  # if so, that launch saved nothing
        optimizer.learning_rate = rate
    done = first_epoch + round((steps - first_step) / steps_per_epoch)

# Only rank 0 writes. A kill leaves each file whole.
if rank == 0:
    print(f"{len(files)} images of {len(classes)} classes. {done} epochs are done in {saved}.")
    callbacks += [keras.callbacks.ModelCheckpoint(saved, save_weights_only=is_subclass)]
if rank == 0 and done < options.epochs:
    run = {"format": 2, "classes": classes.tolist(), "checksum": checksum(names, script, *sums)}
    run |= {"ranks": ranks, "since": [steps, done, math.ceil(count / BATCH)]}
    options.output.mkdir(parents=True, exist_ok=True)
    (draft := record.with_name("partial-run.json")).write_text(json.dumps(run))
    draft.replace(record)

schedule = {"batch_size": BATCH, "initial_epoch": done, "epochs": options.epochs}
model.fit(x, y, validation_data=test, callbacks=callbacks, verbose=2 * (rank == 0), **schedule)
sys.exit(guard.message if guard.stopped else 0)
