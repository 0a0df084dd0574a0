"""The files that `fields.py` reads. `scripts.py` trains it."""

import numpy as np
import pytest
import xarray

import fields

VALUES = np.random.default_rng(0).normal(1e5, 1e3, (5, 3, 4)).astype("float32")
VALUES[:, 0, 0] = np.nan


def netcdf(path, y=(0, 1, 2), encoding=None, axes=("time", "y", "x"), **variables):
    arrays = {name: (axes, values) for name, values in variables.items()}
    xarray.Dataset(arrays, {"y": list(y)}).to_netcdf(path, encoding=encoding)
    return str(path)


def test_each_form_of_a_field_gives_the_same_values(tmp_path):
    packed = {
        "p": {"dtype": "int16", "scale_factor": 0.25, "add_offset": 1e5, "_FillValue": -32767}
    }
    np.save(tmp_path / "plain.npy", VALUES)
    np.save(tmp_path / "filled.npy", np.asfortranarray(np.nan_to_num(VALUES, nan=-9999), ">f8"))
    sources = [
        *(str(tmp_path / name) for name in ("plain.npy", "filled.npy")),
        netcdf(tmp_path / "12:00.nc", encoding=packed, p=VALUES),
        netcdf(tmp_path / "two.nc", q=VALUES * 2, p=VALUES) + ":p",
    ]
    found = fields.read(opened := fields.open_fields(sources), slice(None), -9999)
    np.testing.assert_allclose(found, np.stack([VALUES] * 4, -1), atol=0.13)
    mean, deviation, _ = fields.survey(opened, range(5), -9999)
    np.testing.assert_allclose(
        [mean, deviation], [[f(VALUES)] * 4 for f in (np.nanmean, np.nanstd)], 1e-4
    )


def test_what_is_ambiguous_is_named(tmp_path):
    good = netcdf(tmp_path / "good.nc", p=VALUES)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for other, message in (
        (netcdf(tmp_path / "two.nc", p=VALUES, q=VALUES), r"fields \['p', 'q'\]"),
        (netcdf(tmp_path / "flipped.nc", (2, 1, 0), p=VALUES), "their grids"),
        (netcdf(tmp_path / "turned.nc", axes=("x", "y", "time"), p=VALUES), "their axes"),
        (netcdf(tmp_path / "short.nc", p=VALUES[1:]), r"short.nc has \(4, 3, 4\)"),
        (str(tmp_path / "objects.npy"), "cannot be read"),
        (str(tmp_path / "none.nc"), "cannot be read"),
    ):
        with pytest.raises(SystemExit, match=message):
            fields.open_fields([good, other])
