"""A caller's signals: checked, named and standardised."""

from typing import Any, NamedTuple

import numpy as np

MAX_CHANNELS = 32
MAX_SAMPLES = 2 * 10**7
FEWEST_SAMPLES = 32


def as_records(given: Any, name: str) -> list[np.ndarray]:
    """One `(time, channel)` array for each record."""
    is_list = isinstance(given, list | tuple) and len(given) > 0 and np.ndim(given[0]) > 0
    if is_list and isinstance(given[0], list | tuple) and np.ndim(given[0]) == 1:
        raise ValueError(f"{name} is a list of lists, which may be rows or records. Use arrays.")
    records = []
    for record in given if is_list or np.ndim(given) == 3 else [given]:
        try:
            if np.iscomplexobj(record):
                raise TypeError("some are complex")
            array = np.asarray(record, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold real numbers: {error}") from None
        records.append(array[:, None] if array.ndim == 1 else array)
        if array.ndim not in (1, 2) or 0 in array.shape or records[-1].shape[1] > MAX_CHANNELS:
            raise ValueError(
                f"A record of {name} must have shape (time, channel), with at most {MAX_CHANNELS} "
                f"channels, got {array.shape}. A list stands for several records."
            )
    if len(counts := {record.shape[1] for record in records}) > 1:
        raise ValueError(f"The records of {name} have different numbers of channels: {counts}.")
    if (total := sum(map(len, records))) > MAX_SAMPLES:
        raise ValueError(f"{name} has {total:,} samples, and the limit is {MAX_SAMPLES:,}.")
    return records


class Signals(NamedTuple):
    """`records` are standardised, and keep NaN for what is missing."""

    records: list[np.ndarray]
    names: tuple[str, ...]
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, given: Any, symbol: str, names: Any = None, may_lack: bool = False) -> "Signals":
        records = as_records(given, symbol)
        count = records[0].shape[1]
        numbered = [f"{symbol}[{i}]" for i in range(count)] if count > 1 else [symbol]
        names = [names] if isinstance(names, str) else names
        names = tuple(map(str, numbered if names is None else names))
        if len(names) != count:
            raise ValueError(f"{symbol} has {count} channels, but the names {names}.")
        for number, record in enumerate(records):
            if (bad := np.isinf(record) if may_lack else ~np.isfinite(record)).any():
                row, column = np.argwhere(bad)[0]
                raise ValueError(
                    f"{names[column]} is {record[row, column]} at sample {row}"
                    + f" of record {number}" * (len(records) > 1)
                    + (". Mark a missing value by NaN." if may_lack else ". It must be finite.")
                )
        joined = np.concatenate(records)
        for name, values in zip(names, joined.T, strict=True):
            if len(values := values[~np.isnan(values)]) < FEWEST_SAMPLES:
                raise ValueError(
                    f"{name} has too few samples: {len(values)}, and it needs {FEWEST_SAMPLES}."
                )
            if np.ptp(values) <= 1e-13 * np.abs(values).max():
                raise ValueError(
                    f"{name} is constant at {values[0]:g}, so nothing can be learnt of it. "
                    "Leave it out."
                )
        mean, scale = np.nanmean(joined, axis=0), np.nanstd(joined, axis=0)
        return cls([(record - mean) / scale for record in records], names, mean, scale)


def check_lengths(first: list[np.ndarray], second: list[np.ndarray], names: str) -> None:
    if len(first) != len(second):
        raise ValueError(f"{names} have {len(first)} and {len(second)} records.")
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        if len(one) != len(other):
            raise ValueError(
                f"{names} have {len(one)} and {len(other)} samples in record {number}."
            )
