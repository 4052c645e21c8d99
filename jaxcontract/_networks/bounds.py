"""A network's rate, overshoot and gain: found on the host, and callable from `jit`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from .._no_derivative import first_order_only
from .._spectral.rounding import epsilon, tiny
from .._verify import Verdict
from .constraint import MLPContraction
from .host import LARGEST_ENTRY, in_float64, on_host, small_linear_algebra
from .inequality import Certificate, overshoot_of
from .search import Bound, Network
from .system import System, Units, Weights
from .witness import worst_slopes

_QUICK = 600  # unknowns. With more, a certificate that is good enough ends the search.
_UNROLLED = 256  # units, up to which the substeps of a sample are searched as one step


class GainReport(NamedTuple):
    """What the weights of an `MLPField` or a `DrivenODE` prove, in the caller's units.

    Attributes:
        rate: Under one input, two states obey `‖Δx(t)‖ ≤ overshoot · exp(rate · t) ‖Δx(0)‖`.
            With fixed steps that is at the end of each, and not where states are interpolated.
        overshoot: The condition number of the metric that proves this rate.
        gain: From one state, two inputs obey `‖Δy‖₂ ≤ gain · ‖Δu‖₂`, over any length of time. The
            output of a field is its state. It is infinite unless the rate is negative.
    """

    rate: Float[Array, ""]
    overshoot: Float[Array, ""]
    gain: Float[Array, ""]


def _network(weights: Weights, constraint: MLPContraction) -> Network:
    return Network(System.of(weights, constraint.leak, np), weights.widths, constraint)


def _best(network: Network, own: Certificate | None, enough: float = -np.inf) -> Bound:
    """The least growth, by a search or by the certificate that training left."""
    found = [network.growth_under(own)] if own is not None and network.fits(own) else []
    if not (found and found[0].level <= enough):
        found.append(network.least_growth(enough))
    return min(found, key=lambda bound: bound.level)


def _squared_gain(network: Network, growth: float, start: Bound) -> Bound:
    if not start.level < growth:
        return Bound(np.inf, start.certificate, System(*map(np.zeros_like, network.system)))
    return network.least_squared_gain(growth, start.certificate)


def _in_units(network: Network, units: Units) -> Network:
    return dataclasses.replace(network, system=network.system.in_units(units, np))


def find_certificate(
    weights: Weights, constraint: MLPContraction, cap: Units | None
) -> Certificate:
    """A certificate that proves the weights if any does, and otherwise one that comes close."""

    def find(weights: Weights) -> Certificate:
        network, growth = _network(weights, constraint), float(constraint.growth(np.float64))
        # A certificate from early on the path leaves the weights the most room to move.
        best = network.least_growth(enough=growth - 0.01 * network.pace)
        if cap is not None and best.level < growth:
            best = _squared_gain(_in_units(network, cap), growth, best)
        return best.certificate

    return on_host(find, Certificate.plain(weights), weights)


def verdict_on(
    weights: Weights, own: Certificate | None, constraint: MLPContraction, cap: Units | None
) -> Verdict:
    """On one network, as stored."""
    if max(np.abs(leaf).max() for leaf in jax.tree.leaves(weights)) > LARGEST_ENTRY:
        raise ValueError(f"The field has weights beyond the limit of {LARGEST_ENTRY:g}.")
    with small_linear_algebra():
        (weights, own), target = in_float64((weights, own)), float(constraint.growth(np.float64))
        network, (size, units) = _network(weights, constraint), (weights.size, sum(weights.widths))
        posed = network.system.closed() if cap is None else _in_units(network, cap).system
        is_proved = own is not None and network.fits(own) and network.proves(posed, own, target)
        best = _best(network, own, target if size**2 / 2 + units > _QUICK else -np.inf)
        upper = constraint.rate(best.level)
        if is_proved or best.level <= target:
            upper = min(upper, constraint.delta)
        lower, slopes = worst_slopes(network.system, constraint)
        verdict = Verdict.of(
            constraint.rate(lower, -1), upper, constraint.delta, slopes=slopes,
            exact_flow=constraint.euler_step is None,
            overshoot=float(overshoot_of(best.certificate.metric, np)),
        )  # fmt: skip
        if verdict and cap is not None and not is_proved:
            has_gain = _squared_gain(_in_units(network, cap), 0.0, best).level <= 1
            return verdict if has_gain else dataclasses.replace(verdict, status="unknown")
        return verdict


def _with_slope(value: Array, slope: System, system: System) -> Array:
    """`value`, rounded up, with this derivative by the system."""
    pairing = optax.tree.vdot(slope, system)
    value = value * (1 + 2 * epsilon(value) * jnp.sign(value)) + tiny(value) * (value >= 0)
    return value + jnp.nan_to_num(pairing - jax.lax.stop_gradient(pairing))


@jax.custom_jvp
def _first_order(weights: Weights) -> Weights:
    """The host gives first derivatives only."""
    return weights


_first_order.defjvp(lambda primals, tangents: (first_order_only(primals)[0], tangents[0]))


def _rate(bound: Bound, constraint: MLPContraction) -> tuple[float, System, float]:
    """With its derivative and its overshoot."""
    rate, nudge = constraint.rate(bound.level), 1e-6 * bound.certificate.pace
    factor = np.nan_to_num((constraint.rate(bound.level + nudge) - rate) / nudge)
    slope = System(*(factor * rows for rows in bound.slope))
    return rate, slope, overshoot_of(bound.certificate.metric, np)


def own_rate(
    weights: Weights, own: Certificate | None, constraint: MLPContraction, may_search: bool = True
) -> tuple[Array, Array]:
    """The rate and the overshoot under its own certificate, or if that proves none, by a search."""

    def find(weights: Weights, own: Certificate | None) -> tuple:
        if own is not None and not may_search:
            return _rate(_network(weights, constraint).growth_under(own), constraint)
        enough = -np.inf if own is None else np.finfo(float).max
        return _rate(_best(_network(weights, constraint), own, enough), constraint)

    system = System.of(_first_order(weights), constraint.leak, jnp).closed()
    number = system.rates[0, 0]
    rate, slope, overshoot = on_host(find, (number, system, number), weights, own)
    return _with_slope(rate, slope, system), overshoot * (1 + epsilon(number) * (overshoot > 1))


def report_on(
    weights: Weights,
    own: Certificate | None,
    constraint: MLPContraction,
    units: Units,
    substeps: int = 1,
) -> GainReport:
    """The best rate, and the best gain from `units.inputs * u` to `units.outputs * y`."""
    step = constraint.euler_step or 0.0
    count = substeps if substeps * sum(weights.widths) <= _UNROLLED else 1
    has_gain = weights.in_size > 0 and constraint.method == "euler"

    def sampled(system: System, xp: Any) -> System:
        system = system.in_units(units, xp)
        return system.unrolled(step, count, xp) if count > 1 else system

    def find(weights: Weights, own: Certificate | None) -> tuple:
        network = _network(weights, constraint)
        best, system = _best(network, own), sampled(network.system, np)
        gain, slope = np.inf if weights.in_size else 0.0, System(*map(np.zeros_like, system))
        if has_gain:
            longer = dataclasses.replace(
                constraint, euler_step=count * step or None, delta=0, leak=0
            )
            whole = Network(system, weights.widths * count, longer)
            bound = _squared_gain(whole, 0.0, best if count == 1 else whole.least_growth())
            # Step by step, each sample counts as the input of every substep.
            gain = np.sqrt(bound.level * substeps / count) * (1 + 1e-9)
            slope = System(*(gain / bound.level / 2 * rows for rows in bound.slope))
        return _rate(best, constraint), gain, jax.tree.map(np.nan_to_num, slope)

    system = System.of(_first_order(weights), constraint.leak, jnp)
    number, closed, open_ = system.rates[0, 0], system.closed(), sampled(system, jnp)
    like = (number, closed, number), number, open_
    (rate, by_closed, overshoot), gain, by_open = on_host(find, like, weights, own)
    overshoot = overshoot * (1 + epsilon(number) * (overshoot > 1))
    return GainReport(
        _with_slope(rate, by_closed, closed), overshoot, _with_slope(gain, by_open, open_)
    )
