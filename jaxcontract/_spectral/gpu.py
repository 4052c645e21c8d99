"""What the GPU can do, if JAX has one. Every answer only chooses between equivalent programs."""

from collections.abc import Callable

import jax
from jaxtyping import Array

# Pallas promises no stable interface, so its kernel runs only on releases that were tested.
_KERNEL_RELEASES = ((0, 11), (0, 12))
KERNEL_SIZE = 64  # the rows of one tensor-core instruction; smaller matrices are padded


def is_present() -> bool:
    return jax.default_backend() == "gpu"


def _generation() -> int:
    """NVIDIA's major compute capability, or 0."""
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else 0


def has_tensor_cores() -> bool:
    """Whether it multiplies bfloat16 and TF32 in hardware."""
    return _generation() >= 8


def runs_kernel() -> bool:
    return (
        _generation() == 9
        and jax.device_count() == 1  # the compiler cannot shard a kernel
        and jax.__version_info__[:2] in _KERNEL_RELEASES
    )


def on_cuda(special: Callable[..., Array], general: Callable[..., Array], *args: Array) -> Array:
    """A process that has a GPU may still compile for its CPU, or export for a TPU."""
    return jax.lax.platform_dependent(*args, cuda=special, default=general)
