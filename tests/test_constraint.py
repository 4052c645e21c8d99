import jax
import numpy as np
import pytest
from cases import FLOW, constraint

import jaxcontract as jc


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.0, None, -0.1), "empty.*Raise leak"),
        ((0.0, None, 0.0), "degenerate"),
        ((0.0, None, -1.0, 1.0), "degenerate"),
        ((0.0, 0.1, 0.0), "degenerate"),
        ((0.1, 0.1, -2.1), "empty.*must exceed -2.0067"),
        ((0.1, 1.0, 0.0, 3.0), "empty"),
        ((1.5, None), r"min_slope must lie in \[0, 1\]"),
        ((np.nan, None), "min_slope must be finite"),
        ((0.1, 0.0), "euler_step must be positive"),
        ((0.1, None, np.inf), "delta must be finite"),
        ((0.1, None, 0.0, -1.0), "leak must not be negative"),
        ((0.1, 1.0, 1e3), "at most"),
    ],
)
def test_bad_sets_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        constraint(*arguments)


@pytest.mark.parametrize("given", [{"min_slope": 0.1}, {"euler_step": None}])
def test_slope_and_step_have_no_default(given):
    with pytest.raises(TypeError, match="missing"):
        jc.Contraction(**given)


def test_text_is_not_a_number():
    with pytest.raises(TypeError, match="delta must be a number"):
        constraint(0.1, None, "-0.2")


def test_passes_through_jit_unrounded():
    assert jax.jit(lambda c: c)(FLOW) == FLOW


def test_import_is_light_and_changes_no_setting(python):
    result = python(
        "import sys, jaxcontract as jc\n"
        "assert 'jax' not in sys.modules\n"
        "import jax, diffrax, equinox, optax\n"
        "before = dict(jax.config.values)\n"
        "[getattr(jc, name) for name in jc.__all__], jc.experiments, jc.gradient_flow\n"
        "assert before == jax.config.values\n"
        "assert not {'sklearn', 'matplotlib', 'scipy.signal', 'cvxpy'} & set(sys.modules)"
    )
    assert result.returncode == 0, result.stderr
