"""Results in netCDF files.

The root group is the dataset of `to_xarray`. The group "jaxsim" holds the rest of the result:
a JSON description in the variable "record", and the bytes of the arrays it refers to, one after
another, in the variable "arrays".
"""

import contextlib
import importlib.metadata
import io
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.results.encoding import decode, encode, storable
from jaxsim.version import __version__

__all__ = ["attributes", "check_destination", "read", "replacing", "storable", "write"]

FORMAT_VERSION = 1
_GROUP = "jaxsim"


def attributes(result: Any) -> dict[str, str]:
    network = result.network
    numbers = {name: value for name, value in network.params.items() if isinstance(value, float)}
    for name in (*result.sweep, *result.origin.per_chain, *getattr(result, "per_chain", ())):
        numbers.pop(name, None)
    return {
        "model": str(network),
        "parameters": json.dumps(numbers),
        "seed": str(result.seed),
        "method": repr(result.method),
        "engine": result.engine,
        "jaxsim_version": __version__,
        **{f"{name}_version": importlib.metadata.version(name) for name in ("jax", "llvmlite")},
    }


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuses a path that cannot be written, before there is anything to lose."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise ModelError(f"Cannot write {path}: it is a folder.")
    if not target.parent.is_dir():
        raise ModelError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise ModelError(f"Cannot write {path}: no permission to write in {target.parent}.")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A place to write, which takes the place of `path` only once it is whole."""
    target = check_destination(path)
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        os.replace(partial, target)
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write(result: Any, path: str | os.PathLike[str]) -> None:
    import xarray

    if check_destination(path).suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls"):
        raise ModelError(
            f"save writes netCDF, so name the file .nc, not {Path(path).name}. "
            "For a table, use result.to_pandas().to_csv(path)."
        )
    dataset = result.to_xarray()
    for name in list(dataset.variables):
        legal = re.sub(r"^\W|[/\x00-\x1f]|\s$", "_", str(name))
        while legal == _GROUP or (legal != name and legal in dataset.variables):
            legal += "_"
        if legal != name:
            dataset = dataset.rename({name: legal})
            dataset[legal].attrs["long_name"] = name
    dataset.attrs["jaxsim_format"] = FORMAT_VERSION
    arrays: list[np.ndarray] = []
    record = {"result": encode(result.without_bulk(), arrays), "variables": list(dataset)}
    record["arrays"] = [(array.shape, array.dtype.str) for array in arrays]
    parts = {"record": json.dumps(record).encode(), "arrays": b"".join(a.tobytes() for a in arrays)}
    rest = xarray.Dataset(
        {name: (f"{name}_bytes", np.frombuffer(raw, np.uint8)) for name, raw in parts.items()}
    )
    packed = {name: {"zlib": True, "complevel": 1} for name in parts}
    with replacing(path) as partial:
        dataset.to_netcdf(partial, engine="h5netcdf")
        rest.to_netcdf(partial, "a", group=_GROUP, engine="h5netcdf", encoding=packed)


def read(path: str | os.PathLike[str]) -> Any:
    """Reads back a result that `save` wrote.

    >>> js.simulate(js.models.birth_death(), 1.0, n=10, seed=0).save("run.nc")
    >>> js.open("run.nc")["X"].shape
    (10, 101)
    """
    import xarray

    source = Path(path).expanduser()
    if not source.is_file():
        raise ModelError(f"Cannot open {path}: there is no such file.")
    try:
        with xarray.open_dataset(source, engine="h5netcdf", decode_cf=False) as dataset:
            version = dataset.attrs["jaxsim_format"]
            if version > FORMAT_VERSION:
                raise ModelError(f"{path} is in format {version}: upgrade jaxsim to open it.")
            rest = xarray.load_dataset(source, group=_GROUP, engine="h5netcdf", decode_cf=False)
            record = json.loads(rest["record"].values.tobytes())
            raw, arrays = io.BytesIO(rest["arrays"].values.tobytes()), []
            for shape, dtype in record["arrays"]:
                own = raw.read(math.prod(shape) * np.dtype(dtype).itemsize)
                arrays.append(np.frombuffer(own, dtype).reshape(shape))
            variables = [dataset[name].values for name in record["variables"]]
        return decode(record["result"], arrays).with_bulk(variables)
    except ModelError:
        raise
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise ModelError(
            f"{path} is not a whole result saved by jaxsim ({error!r}). Read models with js.load."
        ) from error
