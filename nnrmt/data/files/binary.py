"""Each format that is not a text table, opened by its own library's one call."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.tensors import require_memory

Arrays = Mapping[str, Any]  # A lone array has the empty name.


@contextmanager
def opened(path: Path, format: str) -> Iterator[Arrays | pd.DataFrame]:
    """What a file holds. An .npz gives up each array only when asked, so it must stay open."""
    name, load, extra = _FORMATS[format]
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            yield load(path, file.handle)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Reading {path} needs an extra: pip install 'nnrmt[{extra}]'.") from error
    except MemoryError:
        raise InputError(f"{path} is too large for memory. Save fewer rows.") from None
    except Exception as error:  # No one type covers a damaged file.
        if isinstance(error, pickle.UnpicklingError) or "Object arrays" in str(error):
            raise InputError(
                f"{path} is damaged or holds pickled objects, which could run code when loaded. "
                "Save plain arrays or tensors, such as x.astype(float) and y.astype(str)."
            ) from None
        raise InputError(
            f"{path} is cut short, damaged or not a {name} file ({cause_of(error)}). Save it again."
        ) from error


def _numpy(path: Path, file: IO[bytes]) -> Arrays:
    content = np.load(file, allow_pickle=False)
    if isinstance(content, np.ndarray):
        return {"": content}
    if {"format", "shape", "data"} <= set(content):
        raise InputError(f"{path} holds a SciPy sparse matrix. Save matrix.toarray() instead.")
    largest = max((member.file_size for member in content.zip.infolist()), default=0)
    require_memory(largest, f"{path}, unpacked,")
    return content


def _torch(path: Path, file: IO[bytes]) -> Arrays:
    import torch

    content = torch.load(file, weights_only=True, map_location="cpu")
    if isinstance(content, tuple) and len(content) == 2:
        return {"x": content[0], "y": content[1]}
    if isinstance(content, tuple | list) and all(hasattr(item, "shape") for item in content):
        return {str(position): item for position, item in enumerate(content)}
    if isinstance(content, Mapping):
        return {str(name): item for name, item in content.items()}
    return {"": content}


def _matlab(path: Path, file: IO[bytes]) -> Arrays:
    from scipy.io import loadmat

    try:
        content = loadmat(file, squeeze_me=True)  # MATLAB has no vectors, only thin matrices.
    except NotImplementedError:
        raise InputError(f"{path} is in MATLAB's HDF5 format. Save it with -v7.") from None
    return {name: array for name, array in content.items() if not name.startswith("__")}


def _libsvm(path: Path, file: IO[bytes]) -> Arrays:
    from sklearn.datasets import load_svmlight_file

    return dict(zip("xy", load_svmlight_file(file), strict=True))


# Each format's name, its loader, and the extra that installs its library.
_FORMATS: dict[str, tuple[str, Callable[[Path, IO[bytes]], Any], str]] = {
    "numpy": ("NumPy", _numpy, ""),
    "torch": ("PyTorch", _torch, ""),
    "matlab": ("MATLAB", _matlab, ""),
    "libsvm": ("libsvm", _libsvm, "libsvm"),
    "parquet": ("Parquet", lambda path, file: pd.read_parquet(file), "parquet"),
}
