"""The Markov kernels, and which of them a model needs."""

from bayes_mmtr.inference.mcmc.kernels.augmentation import AugmentationKernel
from bayes_mmtr.inference.mcmc.kernels.base import Kernel
from bayes_mmtr.inference.mcmc.kernels.centering import HoldPredictorKernel, ReleasePredictorKernel
from bayes_mmtr.inference.mcmc.kernels.coefficients import CoefficientKernel
from bayes_mmtr.inference.mcmc.kernels.covariance import HamiltonianKernel, RankJumpKernel, RotationKernel, ScaleKernel
from bayes_mmtr.inference.mcmc.kernels.effects import (
    FamilyKernel,
    GroupEffectsKernel,
    LevelCorrelationKernel,
    LevelEffectsKernel,
    LevelScaleKernel,
)
from bayes_mmtr.inference.mcmc.kernels.residuals import ScaleMixtureKernel, SerialCorrelationKernel
from bayes_mmtr.inference.mcmc.target import Target

__all__ = ["HamiltonianKernel", "Kernel", "list_kernels"]


def list_kernels(target: Target, hamiltonian: HamiltonianKernel, jumps: bool) -> tuple[Kernel, ...]:
    """Return the kernels of one draw, in order."""
    model = target.model
    has_pseudo_observations = not (model.family.has_residual_scale or target.augmentation)
    candidates: list[tuple[Kernel, object]] = [
        (AugmentationKernel(), target.augmentation),
        (CoefficientKernel(), True),
        (LevelEffectsKernel(), model.level_terms),
        (LevelScaleKernel(), model.level_terms),
        (LevelCorrelationKernel(), model.autoregressive_terms),
        (GroupEffectsKernel(), has_pseudo_observations),
        (FamilyKernel(), has_pseudo_observations and model.family.get_priors()),
        (ScaleMixtureKernel(), model.scale_mixtures),
        (SerialCorrelationKernel(), model.serial),
        (HoldPredictorKernel(), target.row_columns is not None),
        (ScaleKernel(), target.row_columns is not None),
        (RankJumpKernel(), model.slopes and jumps),
        (RotationKernel(), model.slopes),
        (hamiltonian, target.scale_sites),
        (ReleasePredictorKernel(), target.row_columns is not None),
    ]
    return tuple(kernel for kernel, is_needed in candidates if is_needed)
