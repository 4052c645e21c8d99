"""What the readers share: errors that name the file, and checks of a header ahead of the data."""

import csv
import errno
import gzip
import math
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np

_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, csv.Error, struct.error, zlib.error)


class Header(NamedTuple):
    """What a file says about an array, which is enough to refuse it unread."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def check_length(self, found: int) -> None:
        """Refuse `found` bytes of data unless the array needs exactly as many."""
        needed = math.prod(self.shape) * self.dtype.itemsize
        if found != needed and not self.dtype.hasobject:  # A pickle has any length, and is refused.
            problem = "truncated or damaged" if found < needed else "more data than its header says"
            raise ValueError(f"{problem}: shape {self.shape} takes {needed:,} bytes, not {found:,}")


@contextmanager
def naming(source: str | os.PathLike[str]) -> Iterator[None]:
    """Report bad content met in the block as a `ValueError` that starts with `source`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{source}: not UTF-8 text; save it again as UTF-8") from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{source}: {error}") from error
    except MemoryError as error:
        raise ValueError(f"{source}: damaged, or too large for the free memory") from error
    except _DAMAGE as error:
        # gzip and SciPy report bad content as an OSError with no error number, and a damaged
        # archive makes zipfile seek to an invalid offset.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
            raise
        raise ValueError(f"{source}: truncated, damaged or in another format ({error})") from error


def open_unpacked(path: Path) -> Any:
    """Open a file, gzipped or not. Browsers unpack a download and keep its `.gz`."""
    with path.open("rb") as stream:
        return gzip.open(path) if stream.read(2) == b"\x1f\x8b" else path.open("rb")


def npy_header(stream: IO[bytes], size: int) -> Header:
    """Peek at the header of an `.npy` stream of `size` bytes, which its array must fill."""
    stream.seek(0)
    npy = np.lib.format
    first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    try:
        shape, _, dtype = read(stream)
    except (SyntaxError, TokenError, TypeError) as error:
        raise ValueError(f"the header of an array is damaged ({error})") from error
    header = Header(shape, dtype)
    header.check_length(size - stream.tell())
    stream.seek(0)
    return header


def npz_headers(path: Path) -> dict[str, Header]:
    """Read the header of each array in an `.npz` file."""
    headers = {}
    with ZipFile(path) as archive:
        for member in archive.infolist():
            # Before NumPy 2.2, `savez` stored its `allow_pickle` argument as an array.
            if member.filename.endswith(".npy") and member.filename != "allow_pickle.npy":
                with archive.open(member) as stream:
                    headers[member.filename[:-4]] = npy_header(stream, member.file_size)
    return headers


def npz_array(path: Path, name: str) -> np.ndarray:
    """Read one array of an `.npz` file to the end of its member, where the checksum is tested."""
    with ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
        npy_header(stream, archive.getinfo(stream.name).file_size)
        return np.lib.format.read_array(stream)


def check_real(dtype: np.dtype) -> None:
    """Refuse complex numbers, text, records and pickled objects."""
    if dtype.kind not in "biuf":
        raise ValueError(f"holds {dtype.name} values; real numbers are needed")
