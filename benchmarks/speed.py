"""Time the library beside its baselines, on whichever device JAX finds, and verify what is timed.

python benchmarks/speed.py [--data MNIST_FOLDER] [SECTION ...]
"""

import argparse

from speed_kernels import kernel_steps
from speed_mlp import mlp_search, mlp_steps
from speed_other import command, other
from speed_projection import batched, cold, gradients, large
from speed_training import first_calls, steps
from timing import describe_machine

# Sections that start fresh processes come first, while this one holds no accelerator memory.
SECTIONS = {
    f.__name__: f
    for f in (
        first_calls,
        command,
        large,
        mlp_steps,
        steps,
        kernel_steps,
        mlp_search,
        cold,
        batched,
        gradients,
        other,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--data", help="images to train on (default: the bundled digits, enlarged)")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    for name in args.sections or SECTIONS:
        SECTIONS[name](args.data)
    print()
    describe_machine()
