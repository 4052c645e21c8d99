"""The data set that the flags of `train` and `evaluate` name."""

import argparse

from ..experiments import Dataset, load_data


def data_from(args: argparse.Namespace) -> Dataset:
    flags = {name: getattr(args, name) for name in ("label", "ignore", "test", "split_seed")}
    return load_data(args.data, **flags, keep_uint8=True, image_size=args.image_size)
