"""Saved fits: one netCDF file, which ArviZ opens too. docs/saved-fits.md describes the format."""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr.data.atomic import write_atomically
from bayes_mmtr.inference.map.cross_validation import DEFAULT_FOLD_COUNT
from bayes_mmtr.model.component import Component
from bayes_mmtr.model.terms import MATRIX
from bayes_mmtr.preprocessing.labels import decode_label, encode_label, format_truncated
from bayes_mmtr.results.inference_data import PER_AXIS, SAMPLE, VARIABLES
from bayes_mmtr.results.migrations import CHANGED_KINDS, migrate_format_3, migrate_formats_1_and_2
from bayes_mmtr.results.records import RECORD_TYPES
from bayes_mmtr.results.result import Result
from bayes_mmtr.results.saved_components import MissingComponentError, decode_component, encode_component

FORMAT = "bayes_mmtr"
FORMAT_VERSION = 4
KINDS = {record_type.cls: kind for kind, record_type in RECORD_TYPES.items()}
FIT_GROUP = "fit"
# ArviZ's groups that hold a value for each training row, or for each group of them.
ROW_GROUPS = ("observed_data", "constant_data", "log_likelihood", "posterior_predictive", "prior_predictive")


def _pack(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    """Return `value` as JSON, with its numeric arrays and its DataTree moved to `arrays`, under names from `name`."""
    if kind := KINDS.get(type(value)):
        return {"kind": kind, **_pack(RECORD_TYPES[kind].read(value), name, arrays)}
    if isinstance(value, Component):
        return {"kind": "component", **_pack(encode_component(value), name, arrays)}
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return {"pairs": _pack(list(value.items()), name, arrays)}
    if isinstance(value, xr.DataTree):
        arrays["idata"] = value
        return {"idata": True}
    if isinstance(value, pd.DataFrame):
        return {"table": _pack({column: value[column].to_numpy() for column in value}, name, arrays)}
    if isinstance(value, dict):
        return {"record": {key: _pack(item, f"{name}.{quote(key, safe='')}", arrays) for key, item in value.items()}}
    if isinstance(value, pd.Index):
        return {"labels": [encode_label(label) for label in value]}
    if isinstance(value, pd.Series | xr.DataArray):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[name] = xr.Variable([f"{name}.axis{k}" for k in range(value.ndim)], value)
        return {"array": name}
    if isinstance(value, list | tuple | range | np.ndarray):
        items = [_pack(item, f"{name}.{k}", arrays) for k, item in enumerate(value)]
        return {"items": items} if isinstance(value, tuple) else items
    return None if value is None else encode_label(value)


def _unpack(value: Any, arrays: dict[Any, Any], build_record: Callable[[str, dict[str, Any]], Any]) -> Any:
    def unpack(value: Any) -> Any:
        match value:
            case {"kind": kind, "record": record}:
                return build_record(kind, unpack({"record": record}))
            case {"idata": True}:
                return arrays["idata"]
            case {"table": columns}:
                return pd.DataFrame(unpack(columns))
            case {"record": record}:
                return {key: unpack(item) for key, item in record.items()}
            case {"pairs": pairs}:
                return dict(unpack(pairs))
            case {"labels": labels}:
                return pd.Index([decode_label(label) for label in labels], tupleize_cols=False)
            case {"array": name}:
                return arrays[name].values
            case {"items": items}:
                return tuple(unpack(items))
            case list():
                return [unpack(item) for item in value]
        return decode_label(value)

    return unpack(value)


def _select_groups(idata: xr.DataTree, row_count: int, include_data: bool) -> dict[str, xr.Dataset]:
    """Return the groups of `idata` to save, by path. Those that may reveal training rows need `include_data`."""
    if FIT_GROUP in idata.children:
        raise ValueError(f"idata_ has a group named {FIT_GROUP!r}, which the file format reserves. Rename it.")
    groups = {node.relative_to(idata): node.to_dataset(inherit=False) for node in idata.descendants}
    if include_data:
        return groups
    omitted = [path for path in groups if path.split("/")[0] in ROW_GROUPS]
    groups = {path: data for path, data in groups.items() if path not in omitted}
    for path, data in groups.items():
        model_dims = {dim for name in _list_model_variables(data, path) for dim in data[name].dims}
        row_dims = [dim for dim, size in data.sizes.items() if size == row_count and dim not in (*SAMPLE, *model_dims)]
        groups[path] = data.drop_dims(row_dims)
        omitted += [f"{path}/{name}" for name in data.data_vars if name not in groups[path]]
    if omitted:
        warnings.warn(
            f"These parts of idata_ may reveal training rows, and are not saved: {format_truncated(omitted, 10)}. "
            "Pass include_data=True to keep them.",
            stacklevel=4,
        )
    return groups


def _list_model_variables(data: xr.Dataset, path: str) -> list[str]:
    """Return the variables of a group that are the model's parameters, whose axes are never the rows."""
    names = map(str, data.data_vars) if path in ("posterior", "prior") else ()
    return [name for name in names if name.rstrip("0123456789") in (*VARIABLES, *PER_AXIS) and name != "y"]


def write_fit(
    path: str | os.PathLike[str], estimator: str, settings: dict[str, Any], result: Result, include_data: bool
) -> None:
    """Save a fit, with the name and the `settings` of the estimator that made it."""
    if not isinstance(settings["random_state"], int | np.integer):
        settings = settings | {"random_state": None}  # a generator's state is not a setting
    if hasattr(settings.get("cv"), "get_n_splits"):  # nor is a splitter, which is code
        settings = settings | {"cv": DEFAULT_FOLD_COUNT}
    if not include_data and len(result.predictor.levels.get(MATRIX, ())):
        warnings.warn(
            "The effects of shared matrices are not saved, because recognising a matrix would reveal training rows. "
            "The loaded fit predicts every matrix as a new one. To keep the effects, save with include_data=True "
            "(--include-data), or declare the stimulus in clusters.",
            stacklevel=3,
        )
    result = (
        replace(result, stored_rows=result.get_stored_rows().validate_checksums())
        if include_data
        else result.without_rows()
    )
    arrays: dict[str, Any] = {}
    saved = {"estimator": estimator, "settings": settings, "result": result}
    record = {name: _pack(value, name, arrays) for name, value in saved.items()}
    of_idata = _select_groups(arrays.pop("idata", xr.DataTree()), int(result.group_sizes.sum()), include_data)
    arrays["record"] = xr.Variable("record.byte", np.frombuffer(json.dumps(record).encode(), dtype=np.uint8))
    groups = {
        "/": xr.Dataset(attrs={"format": FORMAT, "format_version": FORMAT_VERSION}),
        FIT_GROUP: xr.Dataset(arrays),
    }
    groups |= of_idata
    # Checksums turn silent damage into an error on loading.
    encoding = {
        f"/{group}": {
            name: {"fletcher32": True}
            for name, array in data.items()
            if array.ndim and array.size and array.dtype.kind in "biuf"
        }
        for group, data in groups.items()
        if group != "/"
    }
    # HDF5 can crash the process if the disk fills under it, so the file is built in memory.
    content = io.BytesIO()
    xr.DataTree.from_dict(groups).to_netcdf(content, engine="h5netcdf", encoding=encoding)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.getbuffer())


def _read_record(tree: xr.DataTree, version: int, components: Iterable[Component]) -> dict[str, Any]:
    groups = {node.relative_to(tree): node.to_dataset(inherit=False).load() for node in tree.descendants}
    arrays = dict(groups.pop(FIT_GROUP).variables)
    idata = xr.DataTree.from_dict(dict(sorted(groups.items(), key=lambda group: group[0] != "posterior")))

    def build_record(kind: str, fields: dict[str, Any]) -> Any:
        if kind == "component":
            return decode_component(fields, components)
        return fields if version == 3 and kind in CHANGED_KINDS else RECORD_TYPES[kind].build(fields)

    saved = _unpack({"record": json.loads(arrays["record"].values.tobytes())}, arrays | {"idata": idata}, build_record)
    saved = migrate_formats_1_and_2(saved, version, idata) if version < 3 else saved
    return saved | {"result": migrate_format_3(saved["result"])} if version < 4 else saved


def read_fit(
    path: str | os.PathLike[str],
    rebuild: Callable[[str, dict[str, Any], Result], Any],
    components: Iterable[Component] = (),
) -> Any:
    """Return what `rebuild` makes of the estimator's name, its settings and its result."""
    damaged = f"{path} is damaged, or is not a fit saved by bayes_mmtr"
    with Path(path).open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf", phony_dims="sort") as tree:
                version = int(tree.attrs["format_version"]) if tree.attrs.get("format") == FORMAT else None
                if version is not None and 1 <= version <= FORMAT_VERSION:
                    saved = _read_record(tree, version, components)
                    return rebuild(saved["estimator"], saved["settings"], saved["result"])
        except MemoryError, MissingComponentError:
            raise
        except Exception as error:  # HDF5 reports damage through many exception types
            raise ValueError(f"{damaged} ({error}).") from None
    if version is not None and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} was saved by a newer bayes_mmtr, in format version {version}; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade bayes_mmtr."
        )
    raise ValueError(f"{damaged}.")
