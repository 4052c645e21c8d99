"""Run one step of every constrained weight, in the way that suits the device.

A GPU stops at each branch to ask its host which way to go, and that costs as much as a whole clip.
So there all weights first take a step that has no branch, and one question covers them all.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._status import raise_on_failure
from .step import Step


class Job(eqx.Module):
    """`step(*options, *shared, *stacked, at_once)`, where `stacked` starts with the weight."""

    step: Callable[..., Step] = eqx.field(static=True)
    options: tuple = eqx.field(static=True)
    shared: tuple
    stacked: tuple
    can_go_at_once: bool = eqx.field(static=True)


@functools.partial(jax.jit, static_argnums=1)
def _run(job: Job, at_once: bool) -> Step:
    in_turn = in_turn_on_a_cpu(lambda *arrays: job.step(*job.options, *arrays, at_once=at_once))
    step = functools.partial(in_turn, *job.shared)
    return over_leading_axes(step, job.stacked[0].ndim - 2)(*job.stacked)


def _with_branches(job: Job, throw: bool) -> Step:
    step = _run(job, False)
    if not throw:
        return step
    # The check must feed the update, but passing the update through it would copy it.
    one = raise_on_failure(jnp.ones((), step.update.dtype), step.status)
    return step._replace(update=step.update * one)


def run_jobs(jobs: dict[int, Job], throw: bool) -> dict[int, Step]:
    return {number: _with_branches(job, throw) for number, job in jobs.items()}
