"""The approximate posterior probabilities of the ranks, from their scores."""

from math import prod

import numpy as np
from scipy.special import logsumexp, softmax

from bayes_mmtr.inference.map.estimate import SLOPES, Candidate, RankPosterior
from bayes_mmtr.inference.map.ranks import FitsByRank, RankSelector
from bayes_mmtr.inference.map.score import SELECTION_MARGIN
from bayes_mmtr.model.terms import KroneckerSlopes
from bayes_mmtr.model.terms.kronecker import prior

SIZE_COUNT, REPLICATE_COUNT = 64, 8  # of the draws from the prior
MAX_CONSECUTIVE_REJECTIONS = 4  # after which larger slopes are not tried


def _score_prior_draws(
    selector: RankSelector, term: KroneckerSlopes, baseline: Candidate, rng: np.random.Generator
) -> list[float]:
    """Return the score change from `baseline` for prior draws of slopes of rising size, until they are rejected."""
    estimate, problem, losses = baseline.estimate, selector.problem, list[float]()
    origin, has_scale = selector.score_mean(estimate, baseline), estimate.model.family.has_residual_scale
    for quantile in (np.arange(SIZE_COUNT) + 0.5) / SIZE_COUNT:
        ratio = term.prior_scale * float(prior.compute_size_quantile(1 - quantile))
        slopes = [
            rng.normal(size=shape)[:, : rng.geometric(1 - prior.RANK_DECAY)]
            for shape in zip(problem.z_shape, problem.max_ranks, strict=True)
        ]
        scale = (ratio / term.design_norm / prod(map(np.linalg.norm, slopes))) ** (1 / len(slopes))
        growth = np.hypot(1, ratio) if has_scale else 1.0  # the other variances keep their share of the total
        others = {
            each.name: growth * estimate.parameters[each.name]
            for each in estimate.model.random_terms
            if each is not term
        }
        drawn = estimate.with_parameters(others | {SLOPES: tuple(scale * L for L in slopes)})
        # Pseudo-observations were fitted without slopes, and are too rough to speak for any.
        losses.append(max(selector.score_mean(drawn, baseline) - origin, -np.inf if has_scale else 0.0))
        if min(losses[-MAX_CONSECUTIVE_REJECTIONS:]) > SELECTION_MARGIN:
            break
    return losses


def _score_unlocated_slopes(selector: RankSelector, fits: FitsByRank) -> float:
    """Return the score of slopes in no direction that the data single out: the likelihood, averaged over their prior.

    Short groups fit nearly any slopes as well as none, and then most of the posterior is far from every mode.
    """
    baseline, rng = fits.without_slopes, np.random.default_rng(0)
    term = baseline.estimate.model.slopes
    if (
        term is None
        or not (selector.is_penalized and any(selector.problem.max_ranks))
        or fits.best.score < baseline.score - SELECTION_MARGIN
    ):
        return np.inf
    replicates = [_score_prior_draws(selector, term, baseline, rng)]
    if len(replicates[0]) > SIZE_COUNT / 3:  # large slopes are still plausible, and their likelihood varies widely
        replicates += [_score_prior_draws(selector, term, baseline, rng) for _ in range(REPLICATE_COUNT - 1)]
    weight = prior.SLOPE_PRIOR_ODDS / SIZE_COUNT / len(replicates)
    return baseline.score - 2 * logsumexp(-np.concatenate(replicates) / 2, b=weight)


def compute_rank_posterior(selector: RankSelector, fits: FitsByRank) -> RankPosterior:
    ordered, unlocated = [fits.fits[ranks] for ranks in sorted(fits.fits)], _score_unlocated_slopes(selector, fits)
    scores = np.nan_to_num([*(fit.score for fit in ordered), unlocated], nan=np.inf, posinf=1e300)
    probabilities = softmax(-scores / 2) if len(ordered) > 1 or unlocated < np.inf else np.array([1.0, 0.0])
    return RankPosterior(tuple(fit.estimate for fit in ordered), probabilities[:-1], float(probabilities[-1]))
