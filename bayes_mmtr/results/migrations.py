"""Reading older formats. Formats 1 and 2 become the fields of format 3, and those become a `Result`."""

from math import prod
from typing import Any

import numpy as np
import xarray as xr

from bayes_mmtr.linalg.factors import (
    INTERCEPT_COLUMNS,
    MATRIX_COLUMNS,
    Columns,
    DiagonalFactor,
    Factor,
    KroneckerFactor,
)
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.families import FAMILIES
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import (
    GROUPS,
    MATRIX,
    ClusterIntercept,
    GroupIntercept,
    GroupVariance,
    IsotropicSlopes,
    KroneckerSlopes,
    MatrixIntercept,
    SerialCorrelation,
    Term,
)
from bayes_mmtr.preprocessing.designs import DesignScaling
from bayes_mmtr.preprocessing.specification import TERM_SETTINGS
from bayes_mmtr.results.findings import Findings
from bayes_mmtr.results.penalized import DEFAULT_TITLE, PAPER_TITLE, compute_eigenvalue_shares
from bayes_mmtr.results.predictor import Predictor
from bayes_mmtr.results.records import RECORD_TYPES
from bayes_mmtr.results.result import Result

type Fields = dict[str, Any]

# The kinds of format 3 whose keys differ from today's. They are read as plain fields.
CHANGED_KINDS = ("result", "predictor", "findings", "parts", "parameters", "group effects")


def _build(kind: str, fields: Fields) -> Any:
    return RECORD_TYPES[kind].build(
        {key: value for key, value in fields.items() if key in RECORD_TYPES[kind].attributes}
    )


def _build_model(result: Fields) -> Model:
    parts, shape = result["predictor"]["parts"], result["predictor"]["schema"].z_shape
    terms: list[Term] = [
        *[KroneckerSlopes().replace(shape=shape)] * any(result["max_rank"]),
        *[GroupIntercept()] * result["options"].random_intercept,
        *(MatrixIntercept() if name == MATRIX else ClusterIntercept(name) for name in parts["factors"]),
        *[GroupVariance()] * parts["group_noise"],
        *[IsotropicSlopes().replace(shape=shape)] * parts["diffuse_slopes"],
        *[SerialCorrelation(result["predictor"]["gap"])] * parts["serial"],
    ]
    return Model(FAMILIES[parts["family"]], tuple(terms))


def _build_draws(model: Model, draws: Fields) -> ParameterDraws:
    auxiliary, covariance = dict(draws["extras"]), dict[str, Factor]()
    for term in model.group_terms:
        scales: Any = draws.get("diffuse") if term.is_group_slopes else draws["theta"][:, None]
        is_kronecker = term is model.slopes
        covariance[term.name] = (
            KroneckerFactor(term.columns, tuple(draws["factors"]))
            if is_kronecker
            else DiagonalFactor(term.columns, scales, prod(term.shape))
        )
    for term, sds in zip(model.level_terms, np.transpose(auxiliary.pop("cluster_sd", [])), strict=True):
        covariance[term.name] = DiagonalFactor(term.columns, (sds / draws["tau"])[:, None])
    return ParameterDraws(draws["beta"], draws["tau"], covariance, auxiliary)


def _build_effects(model: Model, predictor: Fields, draws: ParameterDraws) -> RandomEffects:
    """The groups' latent effects were [vec C_i, any vec D_i, c_i0], and their means [vec A_i, a_i]."""
    effects, means, latent, end = predictor["effects"], {}, {}, 0
    rank, slopes = prod(L.shape[2] for L in predictor["draws"]["factors"]), effects["mean"][:, :-1]
    columns = {
        KroneckerSlopes.name: slice(rank),
        IsotropicSlopes.name: slice(rank, -1),
        GroupIntercept.name: slice(-1, None),
    }
    for term in model.group_terms:
        latent[term.name] = np.ascontiguousarray(effects["latent"][..., columns[term.name]])
        means[term.name], slopes = (slopes, 0 * slopes) if term.is_group_slopes else (effects["mean"][:, -1:], slopes)
    for term, labels in zip(model.level_terms, predictor["levels"], strict=True):
        own, scales = slice(end, end := end + len(labels)), draws.covariance[term.name].scales  # type: ignore[union-attr]
        means[term.name] = effects["level_means"][own, None]
        latent[term.name] = (effects["level_draws"][:, own] / np.where(scales > 0, scales, np.inf))[..., None]
    return RandomEffects(means, latent, effects.get("log_scales"))


def _build_designs(predictor: Fields, z_weights: tuple[np.ndarray, ...]) -> dict[Columns, DesignScaling]:
    design = DesignScaling(None, predictor["z_centre"], predictor["z_strays"], tuple(z_weights), 1.0)
    if predictor["diffuse_weights"] is not None:
        design = design._replace(norm=float(design.flat_weights.max() / predictor["diffuse_weights"].max()))
    return {
        MATRIX_COLUMNS: design,
        INTERCEPT_COLUMNS: DesignScaling(np.zeros(1, int), np.zeros(1), 1.0, (np.ones(1),), 1.0),
    }


def migrate_format_3(result: Fields) -> Result:
    model, predictor, findings = _build_model(result), result["predictor"], result["findings"]
    draws = _build_draws(model, predictor["draws"])
    estimates: dict[str, Fields] = {
        component.name: {
            name: findings.get(name, values.mean())
            for name, values in component.summarize_parameters(draws.auxiliary).items()
        }
        for component in model.components
    }
    converted = Predictor(
        schema=predictor["schema"],
        model=model,
        designs=_build_designs(predictor, result["z_weights"]),
        levels={GROUPS: predictor["groups"]} | dict(zip(model.factor_names, predictor["levels"], strict=True)),
        beta=predictor["beta"],
        draws=draws,
        point=predictor["point"] and _build_draws(model, predictor["point"]),
        effects=_build_effects(model, predictor, draws),
        noise_mean=predictor["noise_mean"],
    )
    findings = Findings(findings["unasked"], estimates, findings["discounted"], findings["matrix_rows"])
    return _build("result", result | {"predictor": converted, "findings": findings})


def migrate_formats_1_and_2(saved: Fields, version: int, idata: xr.DataTree) -> Fields:
    """Return the record of format 3. These formats held an estimator's attributes by name."""
    settings, fitted = saved["settings"], {name[:-1]: value for name, value in saved["attributes"].items()}
    is_penalized = saved["estimator"] == "MMTR"
    if version < 2 and is_penalized:  # B's penalty was always the lasso
        settings["penalty"] = "lasso"
        fitted |= {"ridge": 0.0, "coef_precisions": np.where(np.isinf(fitted["coef_rates"]), np.inf, 0.0)}
        fitted["tuning"].insert(2, "ridge", 0.0)
    settings |= {"family": "normal"} | dict.fromkeys((*TERM_SETTINGS, "random_slopes"), False)
    variances = {
        "noise": "tau2",
        "intercept": "intercept_variance",
        "slopes": "slope_variance",
        "effect": "effect_variance",
    }
    schema = saved["schema"] | {
        name: tuple(_build(kind, each) for each in saved["schema"][name])
        for name, kind in (("x_axes", "axis"), ("z_axes", "axis"), ("covariates", "covariate"))
    }
    predictor = saved | {
        "schema": _build("schema", schema),
        "draws": saved["draws"] | {"extras": {}},
        "point": saved["mode"] and saved["mode"] | {"extras": {}},
        "parts": settings | {"factors": ()},
        **{"levels": (), "gap": 1.0, "noise_mean": 0.0, "z_strays": 1.0, "diffuse_weights": None},
    }
    result = fitted | {
        "method": _build_penalized_fit(settings, fitted) if is_penalized else _build_posterior(settings, fitted, idata),
        "predictor": predictor,
        "options": _build("options", settings),
        "variances": _build(
            "variances",
            {key: np.float64(fitted[name]) for key, name in variances.items()}
            | {"clusters": {}, "diffuse": np.float64(0)},
        ),
        "findings": {"unasked": (), "discounted": (), "matrix_rows": None},
        "notices": tuple(fitted["notices"]),
        "kept": saved["rows"] and _build("rows", saved["rows"] | {"clusters": {}, "numbers": {}, "checksums": {}}),
    }
    return {"estimator": saved["estimator"], "settings": settings, "result": result}


def _build_penalized_fit(settings: Fields, fitted: Fields) -> Any:
    shares = compute_eigenvalue_shares(fitted["factors"], fitted["z_weights"])
    return _build(
        "penalised", fitted | {"name": PAPER_TITLE if settings["preset"] else DEFAULT_TITLE, "shares": shares}
    )


def _build_posterior(settings: Fields, fitted: Fields, idata: xr.DataTree) -> Any:
    inclusion = fitted.get("inclusion_probabilities")
    priors = fitted["prior_scales"] | {
        "prior": "laplace" if inclusion is None else "spike-slab",
        "rank_prior": settings["rank_prior"],
    }
    convergence = _build("convergence", fitted["diagnostics"] | {"min_tail_ess": np.nan})
    fields = {
        "idata": idata,
        "verdict": convergence,
        "restarts": (),
        "settings": _build("priors", priors),
        "inclusion": inclusion,
    }
    return _build("posterior", fields | {key: fitted[key] for key in ("converged", "rank_prior")})
