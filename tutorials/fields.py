"""Predicts one gridded field from others, in their raw units, on one GPU or many.

Repeat the command to resume, on any number of GPUs. This file stands alone, and the lines that use
tf_mixed are marked "ours".
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
import xarray
from keras import layers, ops

import tf_mixed

# A launcher starts one process, a "rank", for each GPU, and puts their number in one of these.
RANK_COUNTS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# The storm of January 1996 over North America, from Debian's libncarg-data.
STORM = Path("/usr/share/ncarg/data/cdf")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, field = parser.add_argument, "FILE.npy or FILE.nc[:VARIABLE], with the axes time, y and x"
    add("--inputs", nargs="+", default=[f"{STORM}/{x}storm.cdf" for x in "PUV"], help=field)
    add("--target", default=f"{STORM}/Tstorm.cdf", help=field)
    add("--missing", type=float, help="a value that marks gaps, besides NaN and NetCDF's own")
    add("--precision", choices=("autocast", "float32", "stock"), default="autocast")
    add("--batch-size", type=int, default=8, help="of all ranks together")
    add("--epochs", type=int, default=40)
    add("--output", type=Path, default=Path("runs/fields"))
    return parser.parse_args(arguments)


def open_field(source: str) -> Any:
    """An array that is read from the disk only when it is indexed."""
    path, name = (
        (source, "") if Path(source).exists() or ":" not in source else source.rsplit(":", 1)
    )
    try:
        if Path(path).suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r")
        dataset = xarray.open_dataset(path, decode_times=False)  # it unpacks, and masks fill values
    except (OSError, ValueError, EOFError) as error:
        hint = ". It is in Debian's package libncarg-data." * (Path(path).parent == STORM)
        sys.exit(f"{path} cannot be read as a .npy or a NetCDF file of numbers: {error}{hint}")
    fields = [key for key, variable in dataset.data_vars.items() if variable.ndim >= 3]
    if name not in fields and (name or len(fields) != 1):
        sys.exit(f"{path} has the fields {fields}. Name one, as in {path}:NAME.")
    return dataset[name or fields[0]]


def open_fields(sources: list[str]) -> list[Any]:
    fields = list(map(open_field, sources))
    if len({field.shape for field in fields}) > 1 or fields[0].ndim != 3:
        shapes = ", ".join(f"{s} has {f.shape}" for s, f in zip(sources, fields, strict=True))
        sys.exit(f"All fields need one shape, with the axes time, y and x. But {shapes}.")
    named = [field for field in fields if isinstance(field, xarray.DataArray)]
    if len(axes := {field.dims for field in named}) > 1:
        sys.exit(f"The fields differ in their axes: {axes}. Give them the same names and order.")
    try:
        xarray.align(*named, join="exact")
    except ValueError as error:
        sys.exit(f"The fields differ in their times or their grids. Put them on one first: {error}")
    return fields


def read(fields: list[Any], times: Any, missing: float | None) -> np.ndarray:
    """With the fields along the last axis, and NaN in the gaps."""
    values = np.stack([np.asarray(field[times], "float32") for field in fields], -1)
    return np.where(np.isinf(values) | (values == np.float32(missing)), np.nan, values)


def survey(fields: list[Any], times: range, missing: float | None) -> tuple[Any, Any, int]:
    """Each field's mean and deviation, and a checksum. Every rank finds the same."""
    count = total = squares = np.zeros(len(fields))
    checksum = 0
    for time in times:
        values = read(fields, time, missing).astype("float64").reshape(-1, len(fields))
        count = count + np.isfinite(values).sum(0)
        total, squares = total + np.nansum(values, 0), squares + np.nansum(values**2, 0)
        checksum = zlib.crc32(np.nan_to_num(values).tobytes(), checksum)
    if not count.all():
        sys.exit(f"Field {np.argmin(count) + 1} has only gaps at the times that train.")
    deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return total / count, np.where(deviation > 0, deviation, 1), checksum


def build_model(mean: np.ndarray, deviation: np.ndarray) -> keras.Model:
    """Put your own here. It takes and returns raw units. The target's statistics are the last."""
    inputs = keras.Input((None, None, len(mean) - 1))
    x = layers.Rescaling(list(1 / deviation[:-1]), list(-mean[:-1] / deviation[:-1]))(inputs)
    x = ops.where(ops.isnan(x), 0.0, x)  # a gap counts as the mean
    for dilation in (1, 2, 4, 8):
        x = layers.Conv2D(24, 3, padding="same", dilation_rate=dilation, activation="gelu")(x)
    outputs = layers.Rescaling(float(deviation[-1]), float(mean[-1]))(layers.Conv2D(1, 1)(x))
    return keras.Model(inputs, outputs)


def examples(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, targets and weights. A NaN must go before any arithmetic, or the gradient has it."""
    target = values[..., -1:]
    return values[..., :-1], np.nan_to_num(target), np.isfinite(target[..., 0]).astype("float32")


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    rank, ranks = 0, max(int(os.environ.get(name, 1)) for name in RANK_COUNTS)
    if ranks > 1:
        import tf_mixed.horovod as hvd  # ours

        hvd.init()  # ours: joins the other ranks
        hvd.assert_all_joined()  # ours: raises if the launcher left each rank to train alone
        hvd.pin_gpu()  # ours: takes this rank's GPU
        rank = hvd.rank()  # ours

    # Neighbouring times are alike, so the last fifth is held out, and not a random one.
    fields = open_fields([*options.inputs, options.target])
    end = (length := len(fields[0])) * 4 // 5
    if options.batch_size % ranks or length < 5 * ranks:
        sys.exit(f"{ranks} ranks need {5 * ranks} times, and a --batch-size that they divide.")
    mean, deviation, checksum = survey(fields, range(end), options.missing)
    shares = slice(rank, end - end % ranks, ranks), slice(end + rank, None, ranks)
    (x, y, weights), held_out = (examples(read(fields, s, options.missing)) for s in shares)

    run = {"format": 1, "data": checksum, "precision": options.precision}
    if (record := options.output / "run.json").exists() and json.loads(record.read_bytes()) != run:
        sys.exit(
            f"{options.output} is of other data or another precision. Choose another --output."
        )
    if rank == 0:
        options.output.mkdir(parents=True, exist_ok=True)
        (draft := record.with_name("partial-run.json")).write_text(json.dumps(run))
        draft.replace(record)

    keras.utils.set_random_seed(rank)
    is_stock = options.precision == "stock"
    keras.mixed_precision.set_global_policy("mixed_float16" if is_stock else "float32")
    model, optimizer = build_model(mean, deviation), keras.optimizers.Adam()
    if options.precision == "autocast":
        model = tf_mixed.autocast(model)  # ours: float16 products, with float32's range
    if is_stock:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    else:
        optimizer = tf_mixed.AdaptiveLossScaleOptimizer(optimizer)  # ours
    scoring, callbacks = [], [keras.callbacks.LearningRateScheduler(lambda e: 3e-3 * 0.93**e)]
    if rank == 0:  # after a resume, any other ranks get its epoch and its weights
        how = {"double_checkpoint": True, "delete_checkpoint": False}
        callbacks += [keras.callbacks.BackupAndRestore(options.output / "backup", **how)]
    if ranks > 1:
        optimizer = hvd.DistributedOptimizer(optimizer)  # ours: averages the ranks' gradients
        scoring += [hvd.callbacks.MetricAverageCallback()]  # ours: scores of all ranks' data

    def loss(target: Any, prediction: Any) -> Any:
        """In deviations. The square of a rain rate would be far below Adam's epsilon."""
        return ops.square((target - ops.cast(prediction, "float32")) / float(deviation[-1]))[..., 0]

    scores = [keras.metrics.RootMeanSquaredError("rmse"), keras.metrics.MeanAbsoluteError("mae")]
    model.compile(optimizer, loss, weighted_metrics=scores)
    size = options.batch_size // ranks
    model.fit(
        x,
        y,
        sample_weight=weights,
        batch_size=size,
        epochs=options.epochs,
        validation_data=held_out,
        callbacks=[*scoring, *callbacks],
        verbose=2 * (rank == 0),
    )
    x, y, weights = held_out
    result = model.evaluate(x, y, size, 0, weights, callbacks=scoring, return_dict=True)
    if rank == 0:
        print(f"Held out: {result}. The target's deviation is {deviation[-1]:.4g}.")
    if not np.isfinite(result["rmse"]):
        sys.exit("The score is not finite. `tf_mixed.diagnose(model, x, y)` says why.")
    if rank == 0:
        keras.Model(model.input, model.output).save(options.output / "model.keras")
        (options.output / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
