"""The public names. The package loads this module when one of them is first used."""

from ._constraint import Contraction
from ._critical_slope import SlopeBracket, critical_slope
from ._fitting.records import fit_records
from ._fitting.result import Fit
from ._fitting.trajectories import fit_trajectories
from ._log_norm import LogNormBounds, log_norm, log_norm_bounds
from ._models.activations import (
    ELU,
    Activation,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SmoothLeakyReLU,
    Softplus,
    Tanh,
)
from ._models.block import AbstractBlock
from ._models.certify import certified_radius, lipschitz_bound, margin_loss
from ._models.classifier import Classifier
from ._models.conv_ode import ConvODE
from ._models.driven_ode import DrivenODE
from ._models.fixed_layers import Centre, Flatten
from ._models.fixed_steps import RK4
from ._models.mlp_block import MLPBlock
from ._models.mlp_field import MLPField
from ._models.neural_ode import NeuralODE
from ._models.patches import Downsample, PatchODE
from ._models.potential_ode import PotentialODE
from ._networks.bounds import GainReport
from ._networks.constraint import MLPContraction
from ._nodes.abstract import AbstractNode, Proposal, Settled
from ._nodes.capped_kernel import CappedKernel
from ._nodes.contractive import Contractive
from ._nodes.contractive_kernel import ContractiveKernel
from ._nodes.norm_capped import NormCap, NormCapped
from ._project import Projection, project
from ._solvers.gradient_flow import GradientFlow
from ._solvers.splitting import Splitting
from ._status import Status
from ._transforms.keep_contractive import KeepContractiveState, keep_contractive
from ._transforms.params import ParamsVerdict, project_params, verify_params
from ._transforms.picks import Kernel, Layers
from ._transforms.tangent import tangent_gradients
from ._verify import Verdict, verify

__all__ = [
    "ELU",
    "RK4",
    "AbstractBlock",
    "AbstractNode",
    "Activation",
    "CappedKernel",
    "Centre",
    "Classifier",
    "Contraction",
    "Contractive",
    "ContractiveKernel",
    "ConvODE",
    "Downsample",
    "DrivenODE",
    "Fit",
    "Flatten",
    "GainReport",
    "GradientFlow",
    "KeepContractiveState",
    "Kernel",
    "Layers",
    "LeakyReLU",
    "LogNormBounds",
    "MLPBlock",
    "MLPContraction",
    "MLPField",
    "NeuralODE",
    "NormCap",
    "NormCapped",
    "ParamsVerdict",
    "PatchODE",
    "PotentialODE",
    "Projection",
    "Proposal",
    "ReLU",
    "Settled",
    "Sigmoid",
    "SlopeBracket",
    "SmoothLeakyReLU",
    "Softplus",
    "Splitting",
    "Status",
    "Tanh",
    "Verdict",
    "certified_radius",
    "critical_slope",
    "fit_records",
    "fit_trajectories",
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
