"""A fit in plain words and small tables."""

import textwrap

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_mmtr.model.families import Normal
from bayes_mmtr.model.terms import MATRIX, Autoregression, GroupVariance, IsotropicSlopes, RandomTerm, TimeEffect
from bayes_mmtr.preprocessing.arrays import get_entry_names
from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.results.checks import describe_failures
from bayes_mmtr.results.regions import build_region_table, get_axis_names
from bayes_mmtr.results.result import Result

MAX_ENTRIES, MAX_LINES = 30, 12  # of B's entries, and of regions or covariates
# Between these probabilities of slopes the data cannot tell. Their prior is 3/4, and a false finding costs most.
UNLIKELY, LIKELY = 0.25, 0.95
DAYS_PER_UNIT = {"day": 1.0, "hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86_400}


class Summary(str):
    """Text that a notebook or prompt shows as it would print."""

    def __repr__(self) -> str:
        return str(self)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.3g}"


def _format_table(table: pd.DataFrame) -> str:
    named = table.rename_axis(index=[None] * table.index.nlevels)
    return textwrap.indent(named.to_string(float_format=format_number, na_rep=""), "  ")


def _get_bound_names(level: float) -> dict[str, str]:
    return {"lower": f"{100 * (1 - level) / 2:g}%", "upper": f"{100 * (1 + level) / 2:g}%"}


def _wrap_paragraph(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def describe_rows(result: Result) -> str:
    sizes, axes = result.group_sizes, result.schema.x_axes
    spread = f"{sizes.min():,}" + (f" to {sizes.max():,}" if sizes.max() > sizes.min() else "")
    shape = " × ".join(f"{axis.size} {axis.name}" if axis.name else str(axis.size) for axis in axes)
    return f"{sizes.sum():,} rows in {len(sizes):,} groups of {spread}. X is {shape}."


def _format_heading(result: Result) -> list[str]:
    return [f"Mixed model trace regression: {result.method.title}", f"  {describe_rows(result)}"]


def format_p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else f"{value:.2g}"


def _format_comparison(p_value: float) -> str:
    return "= " * bool(p_value >= 0.001) + format_p_value(p_value)


def select_strongest_rows(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return the `count` rows that are furthest from zero, in SDs."""
    scores = ((table["lower"] + table["upper"]) / table["sd"]).abs().fillna(0).to_numpy()
    return table.iloc[np.argsort(-scores, kind="stable")[:count]]


def describe_evidence_for_x(result: Result, level: float) -> str:
    whole = build_region_table(result, None, level).iloc[0]
    test = f"(p {_format_comparison(whole['p_value'])}, for all of B at once)."
    if whole["matters"]:
        return f"X matters {test}"
    if result.tests and result.tests.model_p_value < 1 - level:
        test += (
            f" The model alone would find that it does (p {_format_comparison(result.tests.model_p_value)}), but the "
            "cluster-robust test does not: groups or levels disagree more than the model allows."
        )
        return f"There is no clear evidence that X matters {test}"
    if result.slope_probability >= LIKELY and not result.schema.separate_z:
        return f"There is no clear evidence that X matters on average {test} But groups differ in their slopes."
    return f"There is no clear evidence that X matters {test}"


def _format_regions(result: Result, level: float) -> list[str]:
    """Whether X matters at all, and then where along each of its axes."""
    if result.tests is None:
        return []
    axes, lines = result.schema.x_axes, ["", textwrap.fill(describe_evidence_for_x(result, level), 100)]
    for k, name in enumerate(get_axis_names(axes) if len(axes) > 1 and result.x_matters(level) else []):
        found = build_region_table(result, k, level).query("matters")
        ending = ", with these summed effects:" if len(found) else "."
        lines.append(f"  Along {name}, {len(found)} of {axes[k].size} matter{'s' * (len(found) == 1)}{ending}")
        if len(found):
            shown = found[found.index.isin(found.nsmallest(MAX_LINES, "p_value").index)]
            shown = shown.assign(p=shown["p_value"].map(format_p_value)).drop(columns=["p_value", "matters"])
            lines.append(textwrap.indent(_format_table(shown.rename(columns=_get_bound_names(level))), "  "))
        if len(found) > MAX_LINES:
            lines.append(f"    … and {len(found) - MAX_LINES} less certain ones; region_table({k}) lists all.")
    return lines


def list_caveats(result: Result, level: float) -> list[str]:
    """How not to read the list of entries."""
    if result.tests is None:
        return []
    caveats, collinear = [], np.flatnonzero(result.tests.tangled)
    if len(collinear):
        names = format_truncated([f"X[{name}]" for name in get_entry_names(result.schema.x_axes, collinear)], 3)
        caveats.append(
            f"Some entries are too correlated with others to tell apart: {names}. Any one can stand in for another, "
            "or none may show although together they do. Judge them with region_table() and contrast()."
        )
    if result.coef_table(level).query("kind == 'entry'")["matters"].any() and not result.x_matters(level):
        caveats.append(
            "With no clear evidence for X as a whole, these may be chance: each interval is for one entry alone."
        )
    return caveats + describe_robust_intervals(result, level)


def describe_robust_intervals(result: Result, level: float) -> list[str]:
    """Return a sentence on the findings whose intervals are cluster-robust, if there are any."""
    if result.robust is None:
        return []
    factors = result.robust.compare_variances(sparse.eye_array(len(result.robust.center), format="csr"))[1].factors
    table = result.method.term_table(result.predictor, level, True)
    terms = np.flatnonzero((factors != "") & (table["lower"] * table["upper"] > 0))
    if not len(terms := terms[terms > 0]):
        return []
    names = dict.fromkeys(name.strip("()") for name in factors[terms])
    return [
        f"For {format_truncated(result.schema.column_names[terms], 3)}, the levels of {' and '.join(names)} disagree "
        "more than the model allows, so the intervals are the wider, cluster-robust ones."
    ]


def _format_coefficients(result: Result, level: float) -> list[str]:
    table, names = result.coef_table(level), _get_bound_names(level)
    entries, terms = table[table["kind"] == "entry"], table[table["kind"] != "entry"]
    chosen = entries[entries["matters"]].drop(columns=["kind", "selected", "matters"]).dropna(axis=1, how="all")
    lines = ["", f"Entries of B that matter: {len(chosen)} of {len(entries)}"]
    lines += map(
        _wrap_paragraph, [f"These are the {result.method.selection_rule(level)}.", *list_caveats(result, level)]
    )
    if len(chosen):
        lines.append(_format_table(select_strongest_rows(chosen, MAX_ENTRIES).rename(columns=names)))
    if len(chosen) > MAX_ENTRIES:
        lines.append(f"  … and {len(chosen) - MAX_ENTRIES} less certain ones; coef_table() lists all.")
    if len(terms):
        shown = terms[terms.index.isin(select_strongest_rows(terms, MAX_LINES).index)]
        lines += ["", "Unpenalised terms", _format_table(shown[["estimate", "sd", *names]].rename(columns=names))]
    if len(terms) > MAX_LINES:
        lines.append(f"  … and {len(terms) - MAX_LINES} less certain ones; coef_table() lists all.")
    return lines


def _format_checks(result: Result) -> list[str]:
    if not result.checks:
        return []
    held = [check.name for check in result.checks if check.holds]
    lines = describe_failures(result.checks) + [f"No sign of trouble with: {', '.join(held)}."] * bool(held)
    return ["", f"Checks: {len(held)} of {len(result.checks)} hold", *map(_wrap_paragraph, lines)]


def _list_other_notices(result: Result) -> list[str]:
    """Those that are not shown with the checks."""
    return [notice for notice in result.notices if notice not in describe_failures(result.checks or ())]


def build_variance_table(result: Result) -> pd.DataFrame:
    found = result.variances
    variances = [("noise", found.noise)] * result.model.family.has_residual_scale
    variances += [("random intercept", found.intercept)] * result.options.random_intercept + [
        ("random slopes", found.slopes)
    ]
    variances += [("shared matrices" if name == MATRIX else name, value) for name, value in found.clusters.items()]
    names = {
        term.name: term.name if term in result.model.custom_terms else ": ".join(term.label)
        for term in result.model.random_terms
    }
    variances += [(names[name], value) for name, value in found.terms.items()]
    table = pd.DataFrame([value for _, value in variances], [name for name, _ in variances], ["variance"])
    table["share"] = (table["variance"] / (table["variance"].sum() or 1.0)).map("{:.0%}".format)
    return table


def _format_variances(result: Result) -> list[str]:
    scale = f" on the {result.model.family.link} scale" * (not result.model.family.has_residual_scale)
    return [
        "",
        f"How groups differ (the variance of a typical row about the population mean{scale})",
        _format_table(build_variance_table(result)),
    ]


def _format_duration(days: float) -> str:
    """Express `days` in the largest unit of which it holds at least one."""
    unit = next((name for name, length in DAYS_PER_UNIT.items() if days > 0.999 * length), "second")
    count = format_number(days / DAYS_PER_UNIT[unit])
    return f"{count} {unit}{'s' * (count != '1')}"


def _describe_lag(result: Result, term: Autoregression) -> str:
    """ρ is given at the median gap between rows. At one unit of time it can be too close to 0 or 1 to read."""
    gap, has_date_factor = term.gap, isinstance(term, TimeEffect) and term.source is not None
    if "time" not in result.schema.needs and not has_date_factor:
        return "between neighbours, taking each group's rows to be in order of time"
    format_gap = _format_duration if result.schema.has_dates or has_date_factor else format_number
    return f"at the median gap in time, {format_gap(gap)}"


def describe_components(result: Result) -> list[str]:
    """Return a sentence for the family, unless it is the normal, and for each term that the tables do not explain."""
    model, findings, lines = result.model, result.findings, []
    for component in model.components[type(model.family) is Normal :]:
        estimates = dict(findings.estimates[component.name])
        if isinstance(component, IsotropicSlopes):
            estimates["variance"] = result.variances.diffuse
        elif isinstance(component, RandomTerm):
            estimates |= {
                "variance": result.variances.terms.get(component.name),
                "level_count": len(result.predictor.levels[component.factor]),
            }
        elif isinstance(component, GroupVariance):
            estimates["scale_range"] = np.quantile(list(result.noise_scales.values()), [0, 1])
        if isinstance(component, Autoregression):
            estimates["lag"] = _describe_lag(result, component)
        setting = "family='normal'" if component is model.family else f"{component.setting_name}=False"
        if sentence := component.describe(estimates):
            lines.append(
                sentence + f" Selected automatically; {setting} leaves it out." * (component.name in findings.selected)
            )
    if findings.downweighted_rows:
        rows = ", ".join(f"{row} ({weight:.2f})" for row, weight in findings.downweighted_rows)
        lines.append(f"The rows with the lowest weights (numbered from 0): {rows}.")
    return lines


def _format_components(result: Result) -> list[str]:
    lines = describe_components(result)
    return ["", "Family and further terms", *map(_wrap_paragraph, lines)] if lines else []


def describe_evidence_for_slopes(result: Result) -> str:
    is_curved = any(check.name == "curvature" and not check.holds for check in result.checks or ())
    caveat = (
        "But the check of curvature fails, and curvature could explain these slopes: groups with different values of X "
        "lie on different parts of one curve."
    )
    verdict = _describe_ranks(result)
    return f"{verdict.rstrip('.')}. {caveat}" if is_curved and result.slope_probability > UNLIKELY else verdict


def _describe_ranks(result: Result) -> str:
    probability, label = (
        result.method.slope_probability,
        "Likeliest ranks" if result.method.rank_marginals() else "Ranks",
    )
    named = ", ".join(f"{rank} for {name}" for name, rank in zip(result.schema.z_axis_names, result.ranks, strict=True))
    if result.has_isotropic_slopes:
        if probability <= UNLIKELY:
            above = "No component stands out above that floor."
        elif probability >= LIKELY:
            above = f"{label} above that floor: {named}."
        else:
            above = f"The data cannot tell whether a component stands out: its probability is {probability:.2f}."
            above += f" If any does, the likeliest ranks are {named}." * any(result.ranks)
        return f"Groups differ a little in every entry. {above}"
    if not any(result.max_rank):
        return "Ranks: 0. The model has no random slopes of X by group."
    if probability <= UNLIKELY:
        return f"{label}: 0. The data show no random slopes: B alone describes every group."
    if probability >= LIKELY:
        return f"{label}: {named}"
    unsure = f"The data cannot tell whether there are random slopes: their probability is {probability:.2f}."
    return unsure + f" If there are, the likeliest ranks are {named}." * any(result.ranks)


def _format_slopes(result: Result, level: float) -> list[str]:
    names, lines = result.schema.z_axis_names, [_wrap_paragraph(describe_evidence_for_slopes(result))]
    if any(result.ranks) and (close := result.method.close_ranks()):
        listed = " or ".join(f"{ranks} (probability {probability:.2f})" for ranks, probability in close)
        lines.append(_wrap_paragraph(f"The evidence cannot choose between these ranks and {listed}."))
    if any(result.max_rank) and (marginals := result.method.rank_marginals()):
        probabilities = pd.DataFrame([pd.Series(pair[0]) for pair in marginals], names).round(2)
        lines += ["", "Probability of each rank", _format_table(probabilities)]
        lines.append(f"  Monte Carlo error: up to {max(pair[1].max() for pair in marginals):.2g}.")
    if any(result.ranks):
        shares = result.method.variance_shares(level).round(2)
        shares = shares[shares.any(axis=1)].rename(index=dict(enumerate(names, 1)), level="mode")
        lines += [
            "",
            "Share of the slopes' variance in each component",
            _format_table(shares.rename(columns=_get_bound_names(level))),
        ]
    return lines


def _format_convergence(result: Result) -> list[str]:
    length, *details = result.method.describe_convergence()
    return ["", ("Converged" if result.method.converged else "NOT converged") + length, *map(_wrap_paragraph, details)]


def build_summary(result: Result, level: float) -> Summary:
    """Return the text of `summary()`."""
    findings = (
        _format_regions(result, level)
        + _format_coefficients(result, level)
        + _format_checks(result)
        + _format_components(result)
    )
    findings += _format_variances(result) + _format_slopes(result, level)
    notices = ["", "Notices", *map(_wrap_paragraph, others)] if (others := _list_other_notices(result)) else []
    return Summary("\n".join(_format_heading(result) + findings + _format_convergence(result) + notices))
