"""`jaxcontract project`."""

import argparse

import jax

from .._project import project
from .._status import Status
from .._verify import verify
from ..experiments._files.matrices import check_writable, read_matrix, write_matrix
from .common import EXIT_STATUS, check_out, constraint_from


def run(args: argparse.Namespace) -> int:
    constraint = constraint_from(args)
    check_out(args)
    check_writable(args.out)
    matrix = read_matrix(args.file, args.name)
    with jax.enable_x64(True):
        result = project(matrix, constraint, perturbation=args.perturbation)
        verdict = verify(result.matrix, constraint, result.certificate)
        check_out(args)  # another run may have written it meanwhile
        write_matrix(args.out, result.matrix)
        if result.status != Status.successful:
            print("The solver stopped early: the result is admissible, but a nearer one may exist.")
    print(f"moved by {float(result.distance):.6g} in Frobenius norm, and wrote {args.out}")
    print(verdict)
    return EXIT_STATUS[verdict.status]
