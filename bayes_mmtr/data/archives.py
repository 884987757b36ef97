"""Read files of named arrays in NumPy's .npz format or in netCDF."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import xarray as xr
from h5netcdf.legacyapi import default_fillvals

from bayes_mmtr.data.dataset import DEFAULT_GROUP_NAMES, ColumnRoles, Dataset, build_labelled_array
from bayes_mmtr.data.label_normalization import format_list, normalize_label
from bayes_mmtr.data.memory import require_memory, validate_entry_count
from bayes_mmtr.data.tables.table import Table

LABEL_BYTES = 64  # memory per value during conversion to a label or a table column


class ArrayHeader(NamedTuple):
    """An array header gives the shape (row axis first) and dtype without loading the data.

    A small compressed file can declare a very large array, so the size is checked before `load` is called.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], xr.DataArray]

    @property
    def required_bytes(self) -> int:
        """Return the number of bytes needed to load the array and process one copy."""
        return prod(self.shape) * (2 * max(self.dtype.itemsize, 4) + LABEL_BYTES * (len(self.shape) == 1))


def _read_npz_header(archive: np.lib.npyio.NpzFile, name: str) -> ArrayHeader:
    def load() -> xr.DataArray:
        values = np.atleast_1d(archive[name])
        return xr.DataArray(values, dims=("row", *(f"mode{k}" for k in range(1, values.ndim))))

    assert archive.zip is not None
    with archive.zip.open(f"{name}.npy") as member:
        is_version_1 = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise ValueError(
            f"Array {name!r} has dtype object, which is never loaded, because unpickling can execute code. "
            "Save numbers, or text with .astype(str)."
        )
    return ArrayHeader(shape or (1,), dtype, load)


def read_npz(path: Path, roles: ColumnRoles, need_y: bool, need_groups: bool) -> Dataset:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            data = _assemble_dataset(
                archive.files, lambda name: _read_npz_header(archive, name), roles, need_y, need_groups
            )
            if not roles.axes:
                return data
            axes = {
                axis: _read_npz_header(archive, _require_array(archive.files, axis, "--axes")) for axis in roles.axes
            }
            if [axis.shape for axis in axes.values()] != [(size,) for size in data.X.shape[1:]]:
                raise ValueError(
                    f"--axes must name an array of labels for each axis of X, which is {data.X.shape[1:]}."
                )
            coords = {name: list(map(normalize_label, axis.load().values)) for name, axis in axes.items()}
    except (BadZipFile, EOFError, KeyError, zlib.error) as error:
        raise ValueError(f"It cannot be read as an .npz archive: {error}") from error
    return replace(
        data, X=build_labelled_array(data.X.values, coords), unused=[name for name in data.unused if name not in coords]
    )


def _decode_variable(raw: xr.Variable) -> np.ndarray:
    """Decode a variable by the CF conventions and mask unwritten values.

    Unwritten values equal the dtype's default fill value, unless the variable defines its own `_FillValue`.
    """
    raw = raw.to_base_variable().compute()
    if raw.dtype.kind in "iuf" and raw.dtype.itemsize > 1 and "_FillValue" not in raw.attrs:  # int8 has no default
        fill = default_fillvals.get(raw.dtype.str[1:])
        if fill is not None and (raw.values == raw.dtype.type(fill)).any():
            raw.attrs["_FillValue"] = raw.dtype.type(fill)
    return xr.decode_cf(xr.Dataset({"decoded": raw}), concat_characters=False, decode_timedelta=False)["decoded"].values


def _read_netcdf_header(file: xr.Dataset, name: str, row_dims: tuple[str, ...]) -> ArrayHeader:
    def load() -> xr.DataArray:
        # Row coordinates are dropped, because all arrays in one file have the same row order.
        labels = {
            dim: list(map(normalize_label, _decode_variable(file.variables[dim])))
            for dim in dims[1:]
            if dim in file.variables
        }
        return xr.DataArray(_decode_variable(raw), dims=raw.dims, coords=labels).transpose(*dims)

    raw = file.variables[name]
    if not set(row_dims) <= set(raw.dims):
        raise ValueError(f"Array {name!r} does not have the row dimension {row_dims[0]!r}.")
    dims = (*row_dims, *(dim for dim in raw.dims if dim not in row_dims))
    return ArrayHeader(tuple(raw.sizes[dim] for dim in dims), raw.dtype, load)


def read_netcdf(path: Path, roles: ColumnRoles, need_y: bool, need_groups: bool) -> Dataset:
    try:
        # Nothing is read or decoded here, not even coordinates, before its size is known.
        with xr.open_dataset(
            path,
            engine="h5netcdf",
            mask_and_scale=False,
            decode_times=False,
            decode_timedelta=False,
            create_default_indexes=False,
            phony_dims="sort",
        ) as file:
            names = [str(name) for name in file.variables]
            # netCDF names its axes, so the rows need not come first.
            per_row = (file.variables[name] for name in (roles.y, roles.groups, *DEFAULT_GROUP_NAMES) if name in names)
            row_dims = next(((str(array.dims[0]),) for array in per_row if array.ndim == 1), ())
            data = _assemble_dataset(
                names, lambda name: _read_netcdf_header(file, name, row_dims), roles, need_y, need_groups
            )
            return replace(data, unused=[name for name in data.unused if name not in file.dims])
    except OSError as error:
        raise ValueError(f"It cannot be read as netCDF-4; older netCDF files need converting: {error}") from error


def _require_array(names: Collection[str], name: str, option: str) -> str:
    if name not in names:
        raise ValueError(f"There is no array {name!r} for {option}. The file has: {format_list(names, max_items=20)}.")
    return name


def _assemble_dataset(
    names: Sequence[str], read_header: Callable[[str], ArrayHeader], roles: ColumnRoles, need_y: bool, need_groups: bool
) -> Dataset:
    """Load only the arrays that have a role in `roles`, and return them as a `Dataset`."""
    if roles.value or len(roles.x) > 1 or len(roles.z) > 1:
        raise ValueError("In a file of arrays, --x and --z each name one array, and --value does not apply.")
    unused = dict.fromkeys(names)
    candidate_names = [name for name in names if name not in roles.ignore]

    def load_array(name: str, option: str) -> xr.DataArray:
        array = read_header(_require_array(names, name, option))
        unused.pop(name, None)
        if array.shape[:1] != (row_count,):
            raise ValueError(
                f"Array {name!r} has shape {array.shape}, but X has {row_count} rows. Axis 0 must index the rows."
            )
        return array.load()

    def load_column(name: str, option: str) -> Table:
        if prod((shape := read_header(_require_array(names, name, option)).shape)[1:]) != 1:
            raise ValueError(f"Array {name!r} has shape {shape}, but {option} needs one value for each row.")
        return Table(pd.DataFrame({name: load_array(name, option).values.ravel()}), "index")

    x, z = roles.x or ["X"], roles.z or [name for name in candidate_names if name == "Z"]
    shape = read_header(_require_array(names, x[0], "--x")).shape
    if len(shape) < 2 or not prod(shape):
        raise ValueError(f"Array {x[0]!r} has shape {shape}, but X needs at least two axes, all non-empty.")
    row_count = shape[0]
    validate_entry_count(prod(shape[1:]))
    groups = roles.groups or next((name for name in DEFAULT_GROUP_NAMES if name in names), "groups")
    has_groups = need_groups or groups in names
    sources = list(dict.fromkeys([*roles.covariates, *roles.categorical]))
    sources = sources or [name for name in candidate_names if name == "covariates"]
    used_names = [*x, *z, *sources, *roles.get_keyword_columns(), *roles.row, groups, *[roles.y] * need_y]
    arrays = {name: read_header(name) for name in used_names if name in names}
    largest = max(arrays, key=lambda name: arrays[name].required_bytes)
    operation = f"Reading {largest!r}, of shape {arrays[largest].shape}, with the other arrays"
    require_memory(sum(array.required_bytes for array in arrays.values()), operation, "its rows or entries")
    covariates: dict[str, np.ndarray | pd.Categorical] = {}
    categorical = []
    for source in sources:
        table = _build_covariate_table(source, load_array(source, "--covariates"))
        parsed_columns = {name: table.read_covariate(name, source in roles.categorical) for name in table.cells.columns}
        covariates |= parsed_columns
        if all(isinstance(values, pd.Categorical) for values in parsed_columns.values()):
            categorical.append(source)
    id_names = [name for name in roles.row if need_y or name in names]
    roles = roles if need_y else roles.without_missing_columns(names.__contains__, need_groups)
    keyword_arguments = roles.read_keyword_arguments(load_column, lambda _, values: values)
    return Dataset(
        y=load_column(roles.y, "--y").read_response(roles.y) if need_y else None,
        groups=np.asarray(load_column(groups, "--groups").read_identifiers(groups)) if has_groups else None,
        Z=load_array(z[0], "--z") if z else None,
        covariates=pd.DataFrame(covariates) if covariates else None,
        ids=pd.DataFrame(
            {name: np.asarray(load_column(name, "--row").read_labels(name)) for name in id_names},
            index=range(row_count),
        ),
        X=load_array(x[0], "--x"),
        roles=replace(
            roles,
            groups=groups if has_groups else None,
            x=x,
            z=z,
            covariates=sources,
            categorical=categorical,
            row=id_names,
        ),
        unused=list(unused),
        **keyword_arguments,
    )


def _build_covariate_table(name: str, array: xr.DataArray) -> Table:
    """Convert a vector to a table of one covariate, or a matrix to a table with one covariate per column."""
    if array.ndim > 2:
        raise ValueError(f"Array {name!r} has shape {array.shape}, but covariates are a vector or a matrix.")
    if array.ndim == 1:
        names = [name]
    elif array.dims[1] in array.coords:
        names = array[array.dims[1]].values.tolist()
    else:
        names = [f"{name}{k}" for k in range(array.shape[1])]
    return Table(pd.DataFrame(array.values, columns=names), "index")
