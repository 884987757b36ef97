"""Render a fit as one self-contained HTML page."""

import base64
import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from bayes_mmtr import plots
from bayes_mmtr.data.atomic import write_atomically
from bayes_mmtr.report.summary import (
    MAX_ENTRIES,
    MAX_LINES,
    build_summary,
    build_variance_table,
    describe_components,
    describe_evidence_for_slopes,
    describe_evidence_for_x,
    describe_rows,
    format_number,
    format_p_value,
    list_caveats,
    select_strongest_rows,
)
from bayes_mmtr.results.checks import build_check_table
from bayes_mmtr.results.groups import compute_components
from bayes_mmtr.results.posterior import Posterior
from bayes_mmtr.results.regions import build_region_table, get_axis_names
from bayes_mmtr.results.result import Fitted, Result

LEVEL = 0.95
DPI = 130  # above the 96 CSS pixels per inch of the page, so that text stays sharp


class Image(NamedTuple):
    title: str
    width: int  # CSS pixels
    png: str  # base64


class Section(NamedTuple):
    title: str
    images: list[Image]
    paragraphs: list[str]
    visible_tables: dict[str, pd.DataFrame]  # always visible
    collapsed_tables: dict[str, pd.DataFrame]  # inside <details> elements


def _render_images(fit: Fitted, *plot_functions: Callable[[Any], Any]) -> list[Image]:
    """Render each of `plot_functions` that applies to `fit` as a PNG image."""
    images = []
    for plot in plot_functions:
        try:
            figure = plot(fit)
        except plots.NotApplicable:
            continue
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=DPI)
        encoded = base64.b64encode(png.getvalue()).decode()
        images.append(Image(figure.get_suptitle(), round(96 * figure.get_figwidth()), encoded))
    return images


def _build_variance_tables(result: Result) -> dict[str, pd.DataFrame]:
    scale = f", on the {result.model.family.link} scale" * (not result.model.family.has_residual_scale)
    tables = {
        f"Variance components of a typical row{scale}": build_variance_table(result).rename_axis("source"),
        f"Variance of one effect of each term, in original units{scale}": result.variance_components.to_frame(),
    }
    return {title: _format_table(table) for title, table in tables.items() if len(table)}


def _build_random_effect_tables(result: Result) -> dict[str, pd.DataFrame]:
    tables = {}
    if isinstance(result.method, Posterior) and any(result.max_rank):
        tables["Joint probability of the ranks"] = result.method.rank_table().round(3).reset_index()
    if any(result.ranks):
        names, shares = dict(enumerate(result.schema.z_axis_names, 1)), result.method.variance_shares(LEVEL)
        tables["Variance shares"] = shares.round(3).rename(index=names, level="mode").reset_index()
        tables["Loadings"] = compute_components(result, True, LEVEL).loadings.reset_index()
    return tables


def _format_table(table: pd.DataFrame) -> pd.DataFrame:
    if "p_value" in table:
        table = table.assign(p_value=table["p_value"].map(format_p_value)).rename(columns={"p_value": "p"})
    return table.reset_index()


def _build_region_section(fit: Fitted) -> Section:
    result = fit.result_
    if result.tests is None:
        return Section("Regions", [], [], {}, {})
    names = get_axis_names(result.schema.x_axes) if len(result.schema.x_axes) > 1 else []
    tables = {
        f"Summed effects by {name}": _format_table(build_region_table(result, k, LEVEL)) for k, name in enumerate(names)
    }
    short_tables = {title: table for title, table in tables.items() if len(table) <= MAX_LINES}
    long_tables = {title: table for title, table in tables.items() if title not in short_tables}
    return Section(
        "Regions",
        _render_images(fit, plots.regions) if names else [],
        [describe_evidence_for_x(result, LEVEL)],
        short_tables,
        long_tables,
    )


def _build_coefficient_section(fit: Fitted) -> Section:
    result, table, visible_tables = fit.result_, fit.result_.coef_table(LEVEL), {}
    entries = table["kind"] == "entry"
    subsets = (
        ("Entries of B that matter", table[entries & table["matters"]], MAX_ENTRIES),
        ("Unpenalised terms", table[~entries], MAX_LINES),
    )
    for title, rows, max_rows in subsets:
        top_rows = (
            select_strongest_rows(rows, max_rows)
            .drop(columns=["kind", "selected", "matters"])
            .dropna(axis=1, how="all")
        )
        if len(top_rows):
            visible_tables[title + f": the {max_rows} most significant of {len(rows):,}" * (len(rows) > max_rows)] = (
                _format_table(top_rows)
            )
    paragraphs = [f"Selection rule: {result.method.selection_rule(LEVEL)}.", *list_caveats(result, LEVEL)]
    full_table = {f"All coefficients in original units, with {LEVEL:.0%} intervals": _format_table(table)}
    return Section("Coefficients", _render_images(fit, plots.coefficients), paragraphs, visible_tables, full_table)


def _build_sections(fit: Fitted) -> list[Section]:
    result = fit.result_
    slope_plots = (plots.covariances, plots.scree, plots.loadings, plots.scores) if any(result.ranks) else ()
    diagnostic_plots = (plots.tuning, plots.trace, plots.rank_histogram, plots.ess, plots.energy)
    settings = pd.DataFrame([(name, str(value)) for name, value in fit.fitted_params_.items()], None, ["name", "value"])
    checks = {"Assumptions": _format_table(build_check_table(result.checks))} if result.checks else {}
    random_effect_images = _render_images(fit, plots.ranks, *slope_plots, plots.group_effects)
    sections = [
        Section("Checks", [], [], checks, {}),
        _build_region_section(fit),
        _build_coefficient_section(fit),
        Section(
            "Random effects",
            random_effect_images,
            [describe_evidence_for_slopes(result)],
            _build_variance_tables(result),
            _build_random_effect_tables(result),
        ),
        Section(
            "Family and further terms", _render_images(fit, plots.time_effect), describe_components(result), {}, {}
        ),
        Section(
            "Residual model", _render_images(fit, plots.residuals, partial(plots.predictive, prior=False)), [], {}, {}
        ),
        Section(
            "Fit diagnostics",
            _render_images(fit, *diagnostic_plots),
            [describe_rows(result)],
            {},
            {"Settings": settings},
        ),
    ]
    return [section for section in sections if any(section[1:])]


def _format_key_statistics(result: Result) -> dict[str, str]:
    entries, family = result.coef_table().query("kind == 'entry'")["matters"], result.model.family
    return {
        "rows": f"{result.group_sizes.sum():,}",
        "groups": f"{len(result.group_sizes):,}",
        "entries of B that matter": f"{entries.sum():,} of {len(entries):,}",
        "most probable ranks" if result.method.rank_marginals() else "ranks": ", ".join(map(str, result.ranks)),
    } | (
        {"family": family.name}
        if not family.has_residual_scale
        else {"residual SD": format_number(np.sqrt(result.variances.noise))}
    )


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if np.isnan(value) else format_number(value)
    return str(value)


def write_report(fit: Fitted, path: str | os.PathLike[str]) -> None:
    """Write the summary, the tables and every plot that applies. An existing file is intact if this fails."""
    result = fit.result_
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayes_mmtr.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["cell"] = _format_cell
    with write_atomically(path) as temporary_path:
        page = environment.get_template("page.html.jinja").render(
            summary=build_summary(result, LEVEL),
            method=result.method.title[0].upper() + result.method.title[1:],
            converged=result.method.converged,
            notices=result.notices,
            statistics=_format_key_statistics(result),
            sections=_build_sections(fit),
            has_training_data=result.stored_rows is not None,
        )
        temporary_path.write_text(page, encoding="utf-8")
