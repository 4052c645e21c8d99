"""What the readers share: errors that name the file, and NumPy headers read ahead of the data."""

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np


class Header(NamedTuple):
    """What a file says about an array, which is enough to refuse it unread."""

    shape: tuple[int, ...]
    dtype: np.dtype


@contextmanager
def naming(source: str | os.PathLike[str]) -> Iterator[None]:
    """Report bad content met in the block as a `ValueError` that starts with `source`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{source}: not UTF-8 text; save it again as UTF-8") from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{source}: {error}") from error
    except (EOFError, RuntimeError, OSError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        # gzip and SciPy report bad content as an OSError with no error number, and a damaged
        # archive makes zipfile seek to an invalid offset.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
            raise
        raise ValueError(f"{source}: truncated, damaged or in another format ({error})") from error


def npy_header(stream: IO[bytes]) -> Header:
    """Read the header at the start of an `.npy` stream."""
    npy = np.lib.format
    first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    return Header(shape, dtype)


def npz_headers(path: Path) -> dict[str, Header]:
    """Read the header of each array in an `.npz` file."""
    headers = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    headers[member.removesuffix(".npy")] = npy_header(stream)
    return headers


def npz_array(path: Path, name: str) -> np.ndarray:
    """Read one array of an `.npz` file."""
    with np.load(path, allow_pickle=False) as archive:
        return archive[name]


def check_real(dtype: np.dtype) -> None:
    """Refuse complex numbers, text, records and pickled objects."""
    if dtype.kind not in "biuf":
        raise ValueError(f"holds {dtype.name} values; real numbers are needed")
