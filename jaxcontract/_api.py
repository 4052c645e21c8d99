"""The public names. The package loads this module when one of them is first used."""

from ._constraint import Contraction
from ._critical_slope import SlopeBracket, critical_slope
from ._log_norm import LogNormBounds, log_norm, log_norm_bounds
from ._models.activations import Activation, LeakyReLU, ReLU, SmoothLeakyReLU, Tanh
from ._models.certify import certified_radius, margin_loss
from ._models.classifier import Classifier
from ._models.driven_ode import DrivenODE, GainReport
from ._models.lipschitz import lipschitz_bound
from ._models.neural_ode import NeuralODE
from ._models.potential_ode import PotentialODE
from ._nodes import Contractive, NormCapped
from ._project import Projection, project
from ._solvers.gradient_flow import GradientFlow
from ._solvers.splitting import Splitting
from ._status import Status
from ._transforms.keep_contractive import KeepContractiveState, keep_contractive
from ._transforms.params import ParamsVerdict, project_params, verify_params
from ._transforms.tangent import tangent_gradients
from ._verify import Verdict, verify

__all__ = [
    "Activation",
    "Classifier",
    "Contraction",
    "Contractive",
    "DrivenODE",
    "GainReport",
    "GradientFlow",
    "KeepContractiveState",
    "LeakyReLU",
    "LogNormBounds",
    "NeuralODE",
    "NormCapped",
    "ParamsVerdict",
    "PotentialODE",
    "Projection",
    "ReLU",
    "SlopeBracket",
    "SmoothLeakyReLU",
    "Splitting",
    "Status",
    "Tanh",
    "Verdict",
    "certified_radius",
    "critical_slope",
    "keep_contractive",
    "lipschitz_bound",
    "log_norm",
    "log_norm_bounds",
    "margin_loss",
    "project",
    "project_params",
    "tangent_gradients",
    "verify",
    "verify_params",
]
