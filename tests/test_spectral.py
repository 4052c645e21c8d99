import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import gaussian, with_spectrum

from jaxcontract._spectral.cholesky import is_positive_definite
from jaxcontract._spectral.matrices import eigh
from jaxcontract._spectral.positive_part import positive_part


@pytest.mark.parametrize("top", [1e-4, 3e-3, 0.05, 0.5, 2.0])
def test_positive_part_bounds_and_approximates(top):
    values = np.concatenate([-np.geomspace(1, 1e-5, 80), np.geomspace(1e-5, top, 48)])
    q = with_spectrum(values)
    part = jax.jit(positive_part)(q.astype(np.float32), jnp.float32(top), jnp.float32(1))
    part = np.asarray(part, float)
    assert np.linalg.eigvalsh(part + part @ part / 2 - q)[0] > -1e-5
    assert (
        np.linalg.norm(part - with_spectrum(np.maximum(values, 0)), 2) < 0.05 * top**0.5 + 0.1 * top
    )


@pytest.mark.parametrize("n", [1, 5, 300])
def test_positive_definite_test(n):
    check = jax.jit(is_positive_definite)
    rest = np.linspace(0.1, 1, n - 1)
    good = with_spectrum(np.append(rest, 1e-4)).astype(np.float32)
    assert check(good)
    assert not check(with_spectrum(np.append(rest, -1e-4)).astype(np.float32))
    for bad in (np.nan, -np.inf):
        for i, j in [(0, 0), (n - 1, 0), (n // 2, n // 2), (n - 1, n - 1)]:
            broken = good.copy()
            broken[i, j] = broken[j, i] = bad
            assert not check(broken)


def test_a_batch_of_eigendecompositions_has_the_right_derivative(x64):
    matrices, direction, weights = gaussian(3, 2, 5, 5).astype(float)

    def loss(matrices, decompose):
        values, vectors = decompose((matrices + matrices.mT) / 2)
        return (values**3).sum() + (weights * vectors**2).sum()

    ends = [loss(matrices + step * direction, np.linalg.eigh) for step in (1e-6, -1e-6)]
    slope = np.sum(jax.grad(loss)(matrices, jax.vmap(eigh)) * direction)
    assert float(slope) == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)
    # Repeated eigenvalues spoil only the derivative of the vectors.
    np.testing.assert_allclose(jax.grad(lambda x: eigh(x)[0].sum())(jnp.eye(3)), np.eye(3))
