"""Plants for `plants.py`. Each maps two inputs, of which it may use one, to its outputs."""

import numpy as np
from scipy.signal import butter, lfilter

NOISE = 0.05  # of each output's spread


def resonance(u: np.ndarray, frequency: float, damping: float) -> np.ndarray:
    radius = np.exp(-damping * frequency)
    poles = [1, -2 * radius * np.cos(frequency), radius**2]
    return lfilter([0, np.sqrt(1 - radius**2) * np.sin(frequency)], poles, u)


def lag(u: np.ndarray, samples: float) -> np.ndarray:
    return lfilter([0, 1 / samples], [1, 1 / samples - 1], u)


def mixer(u: np.ndarray) -> list:
    flow, heat = lag(np.tanh(u[:, 0]) + 0.4 * u[:, 1], 6), resonance(u[:, 1], 0.35, 0.3)
    return [300 + 40 * lag(flow + 0.3 * flow**2, 3), 0.01 * (heat * (1 + 0.4 * flow) - flow)]


def beam(u: np.ndarray) -> list:
    return [sum(resonance(u[:, 0], *mode) for mode in [(0.2, 0.02), (0.55, 0.01), (0.9, 0.005)])]


def servo(u: np.ndarray) -> list:
    positions = [0.0]
    for wanted in u[:-1, 0]:
        positions.append(positions[-1] + np.clip(0.5 * (wanted - positions[-1]), -0.25, 0.25))
    return [lag(np.array(positions), 2)]


def rectifier(u: np.ndarray) -> list:
    return [np.abs(resonance(u[:, 0], 0.4, 0.25) + 0.3)]


def pipe(u: np.ndarray) -> list:
    return [lag(np.append(np.zeros(6), u[:-6, 0]), 10)]


PLANTS = {
    "two inputs and outputs": (mixer, 2, 1),
    "three light resonances": (beam, 1, 1),
    "a saturating rate": (servo, 1, 1),
    "rectifier": (rectifier, 1, 1),
    "a delay, under a slow disturbance": (pipe, 1, 30),
}  # with the number of inputs, and the samples that the noise lasts


def record(plant: tuple, samples: int, rng: np.random.Generator, noise: float = NOISE) -> tuple:
    """It starts in motion."""
    respond, inputs, memory = plant
    u = 2 * lfilter(*butter(2, 0.3), rng.normal(size=(samples + 500, inputs)), axis=0)
    y = np.stack(respond(u), axis=1)
    disturbance = lfilter([1], [1, 1 / memory - 1], rng.normal(size=y.shape), axis=0)
    return u[500:], (y + noise * y.std(axis=0) * disturbance / disturbance.std())[500:]
