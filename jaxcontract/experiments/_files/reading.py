"""What the readers share: errors that name the file, and checks of a header ahead of the data."""

import csv
import errno
import gzip
import io
import math
import os
import struct
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, BinaryIO, NamedTuple, TextIO
from zipfile import BadZipFile, ZipFile

import numpy as np

_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, csv.Error, struct.error, zlib.error)
TEXT_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " ", ".dat": " "}
# Other binary formats are named by their suffix.
_FORMATS = {".pt": "PyTorch", ".pth": "PyTorch", ".h5": "HDF5", ".pkl": "pickle", ".xlsx": "Excel"}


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


@contextmanager
def opened(
    path: str | os.PathLike[str], binary: Collection[str], advice: str
) -> Iterator[tuple[BinaryIO, str, bytes]]:
    """The unpacked stream, its suffix and its first bytes. Errors in the block name the file."""
    if not (path := Path(path)).exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    with naming(path):
        if not path.is_file():
            raise ValueError("not a regular file")
        with open_unpacked(path) as stream:
            suffix, head = Path(path.name.lower().removesuffix(".gz")).suffix, stream.read(4096)
            stream.seek(0)
            if suffix not in (*binary, *TEXT_DELIMITERS) and b"\0" in head:
                kind = _FORMATS.get(suffix, suffix[1:] or "unnamed")
                raise ValueError(f"cannot read the binary {kind} format; {advice}")
            if head.startswith((b"MATLAB 7.3", b"\x89HDF", b"Octave-1-")):
                raise ValueError("cannot read HDF5 (-v7.3) or Octave's -binary; save it with '-v7'")
            yield stream, suffix, head


def is_mat(suffix: str, head: bytes) -> bool:
    """A `.mat` file may also be text."""
    return suffix == ".mat" and (head.startswith(b"MATLAB") or b"\0" in head)


def as_text(stream: BinaryIO, most_bytes: int) -> TextIO:
    stream.seek(most_bytes)  # The size on disk may be the gzipped one.
    if stream.read(1):
        raise ValueError(f"is past the limit of {most_bytes:,} bytes of text")
    stream.seek(0)
    return io.TextIOWrapper(stream, "utf-8-sig")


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
