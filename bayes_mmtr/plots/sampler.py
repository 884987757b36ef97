"""Draw ArviZ's MCMC diagnostics for the scalar parameters and for the slowest-mixing entry of each array."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil, isqrt
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bayes_mmtr.inference.mcmc.convergence import MIN_ESS, MIN_RANK_ESS, compute_rhat_and_ess
from bayes_mmtr.plots.layout import BLUE, GREY, ORANGE, TEXT_COLOR, create_panels, create_plot_collection, set_title
from bayes_mmtr.plots.requirements import NotApplicable, require_posterior
from bayes_mmtr.preprocessing.arrays import get_entry_names
from bayes_mmtr.results.inference_data import SAMPLE
from bayes_mmtr.results.result import Fitted, Result

CHAIN_COLORS = [BLUE, ORANGE, "#1b9e77", "#e6ab02", "#7570b3", "#e7298a", "#66a61e", "#a6761d"]
UNLABELLED: Any = {"title": False, "xlabel": False}
SLOWEST_ENTRY_CAPTION = "Arrays show their slowest-mixing entry."


def _compute_batch_variance_ratio(series: np.ndarray) -> np.ndarray:
    """Return the ratio of batch-means variance to total variance of `series` (chain, draw, n), or −1 if constant.

    The ratio ranks entries approximately as their ESS does, and is much cheaper to compute.
    """
    batch_size = isqrt(series.shape[1])
    batch_means = (
        series[:, : series.shape[1] // batch_size * batch_size].reshape(-1, batch_size, series.shape[2]).mean(axis=1)
    )
    varies = np.ptp(series, axis=(0, 1)) > 1e-12 * np.abs(series).max(axis=(0, 1))
    return np.divide(batch_means.var(axis=0), series.var(axis=(0, 1)), out=-np.ones(len(varies)), where=varies)


def _select_slowest_entries(
    result: Result, plot_name: str, var_names: str | Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return the names and the draws (chain, draw, variable) of the slowest-mixing entry of each variable."""
    posterior, names, draws = require_posterior(result, plot_name).draws, [], []
    available = [str(name) for name in posterior.data_vars]
    requested = [var_names] if isinstance(var_names, str) else var_names
    if requested is not None and not (len(requested) and set(requested) <= set(available)):
        raise ValueError(f"var_names must name some of {', '.join(available)}, not {var_names!r}.")
    axes = {f"Sigma{k}": (axis, axis) for k, axis in enumerate(result.schema.z_axes, 1)} | {"B": result.schema.x_axes}
    for name in requested or [name for name in available if not name.startswith("share")]:
        variable = posterior[name]
        series = variable.values.reshape(*variable.shape[:2], -1)
        variance_ratios = _compute_batch_variance_ratio(series)
        entry = int(variance_ratios.argmax())
        # A constant rank is informative. Any other constant variable is not a parameter of this model.
        if variance_ratios[entry] < 0 and not requested and not (name.startswith("rank") and any(result.max_rank)):
            continue
        if variable.ndim > 2:
            label = get_entry_names(axes[name], [entry]) if name in axes else variable[variable.dims[2]].values[[entry]]
            name += f"[{label[0]}]"
        names.append(name)
        draws.append(series[..., entry])
    return names, np.stack(draws, axis=-1).astype(np.float64)


def _drop_constants(names: list[str], draws: np.ndarray, plot_name: str) -> tuple[list[str], np.ndarray]:
    varies = _compute_batch_variance_ratio(draws) >= 0
    if not varies.any():
        raise NotApplicable(f"plots.{plot_name} needs draws that vary, and those of {', '.join(names)} are constant.")
    return [name for name, is_varying in zip(names, varies, strict=True) if is_varying], draws[..., varies]


def _build_dataset(draws: np.ndarray) -> xr.Dataset:
    dims = (*SAMPLE, "panel")
    return xr.Dataset({"value": (dims, draws)}, dict(zip(dims, map(np.arange, draws.shape), strict=True)))


def _create_titled_panels(title: str, names: list[str], caption: str, xlabel: str) -> tuple[Figure, list[Axes]]:
    figure, axes = create_panels(title, len(names), (3.7, 1.9), caption)
    for ax, name in zip(axes, names, strict=True):
        set_title(ax, name)
    for ax in axes[-3:]:
        ax.set_xlabel(xlabel)
    return figure, axes


def _create_chain_collection(axes: list[Axes], data: xr.Dataset) -> Any:
    colors = np.resize(CHAIN_COLORS, data.sizes["chain"]).tolist()
    return create_plot_collection(axes, data, "panel", aes={"color": ["chain"], "overlay": ["chain"]}, color=colors)


@contextmanager
def _suppress_ess_warning() -> Iterator[None]:
    """Suppress ArviZ's ESS warning, whose threshold is too strict for ranks and thinned draws.

    The fit has already warned if its chains are too short.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* ESS below")
        yield


@_suppress_ess_warning()
def trace(fit: Fitted, var_names: str | Sequence[str] | None = None) -> Figure:
    """Plot the draws of each chain in order, with divergences marked. `var_names` selects posterior variables."""
    from arviz_plots import plot_trace

    result = fit.result_
    idata = require_posterior(result, "trace").idata
    names, draws = _select_slowest_entries(result, "trace", var_names)
    caption = f"{SLOWEST_ENTRY_CAPTION} One colour per chain. Black ticks: divergences."
    figure, axes = _create_titled_panels("Traces", names, caption, "draw")
    data = _build_dataset(draws)
    plot_trace(
        xr.DataTree.from_dict({"posterior": data, "sample_stats": idata["sample_stats"].to_dataset()}),
        plot_collection=_create_chain_collection(axes, data),
        visuals=UNLABELLED
        | {"trace": {"width": 0.5, "alpha": 0.7}, "divergence": {"color": TEXT_COLOR}, "ticklabels": False},
    )
    for ax, name, values in zip(axes, names, np.moveaxis(draws, -1, 0), strict=True):
        if name.startswith("rank"):
            ax.set(ylim=(values.min() - 0.5, values.max() + 0.5), yticks=np.unique(values))
    return figure


@_suppress_ess_warning()
def rank_histogram(fit: Fitted, var_names: str | Sequence[str] | None = None) -> Figure:
    """Draw ArviZ's rank plot: the difference between each chain's rank ECDF and the uniform distribution."""
    from arviz_plots import plot_rank

    result = fit.result_
    names, draws = _drop_constants(*_select_slowest_entries(result, "rank_histogram", var_names), "rank_histogram")
    chain_count, draw_count = draws.shape[:2]
    if chain_count == 1:
        raise NotApplicable("plots.rank_histogram compares chains, and this fit has one.")
    # The uniformity test assumes independent draws without ties. Thinning is bounded so that a stuck chain shows.
    thinning = min(ceil(chain_count * draw_count / compute_rhat_and_ess(draws)[1]), ceil(draw_count / 50))
    pooled = draws[:, ::thinning].reshape(-1, len(names))
    order = np.lexsort((np.random.default_rng(0).random(pooled.shape), pooled), axis=0)
    data = _build_dataset(order.argsort(axis=0).reshape(chain_count, -1, len(names)).astype(np.float64))
    caption = f"{SLOWEST_ENTRY_CAPTION} One colour per chain, thinned by {thinning}. Well-mixed chains stay near zero."
    figure, axes = _create_titled_panels("Rank plots", names, caption, "fractional rank")
    plot_rank(
        xr.DataTree.from_dict({"posterior": data}),
        plot_collection=_create_chain_collection(axes, data),
        visuals=UNLABELLED | {"ecdf_lines": {"width": 1.0}, "remove_axis": False},
    )
    return figure


def ess(fit: Fitted, var_names: str | Sequence[str] | None = None) -> Figure:
    """Plot the bulk and tail effective sample sizes against the number of draws. They should grow linearly."""
    from arviz_plots import plot_ess_evolution

    result = fit.result_
    names, draws = _drop_constants(*_select_slowest_entries(result, "ess", var_names), "ess")
    caption = f"{SLOWEST_ENTRY_CAPTION} Blue: bulk. Red: tail. Dashed: {MIN_ESS}; a rank needs {MIN_RANK_ESS}."
    figure, axes = _create_titled_panels("Effective sample size", names, caption, "total draws")
    data = _build_dataset(draws)
    colors = {
        f"ess_{ess_kind}{suffix}": {"color": color}
        for ess_kind, color in (("bulk", BLUE), ("tail", ORANGE))
        for suffix in ("", "_line")
    }
    plot_ess_evolution(
        xr.DataTree.from_dict({"posterior": data}),
        n_points=min(6, draws.shape[1] // 4),
        min_ess=MIN_ESS,
        plot_collection=create_plot_collection(axes, data, "panel"),
        visuals=UNLABELLED | colors | {"ylabel": False, "min_ess": {"color": GREY, "linestyle": "--"}},
    )
    for ax in axes:
        ax.set_ylim(0)
    return figure


def energy(fit: Fitted) -> Figure:
    """Plot the marginal and transition energy distributions of NUTS, and each chain's BFMI."""
    from arviz_plots import plot_energy

    result = fit.result_
    idata = require_posterior(result, "energy").idata
    caption = "Mixing is slow if BFMI is below the dashed line, or the transition is much narrower than the marginal."
    figure, axes = create_panels("Energy", 2, (4.2, 3.0), caption, width_ratios=(1, 2))
    layout = xr.Dataset(
        {"Energy": (("column", "energy"), np.zeros((2, 2)))},
        {"column": ["bfmi", "energy"], "energy": ["marginal", "transition"]},
    )
    plot_energy(
        idata,
        kind="kde",
        plot_collection=create_plot_collection(axes, layout, "column", aes={"color": ["energy"]}, color=[BLUE, ORANGE]),
        visuals={"legend": False, "title": False},
    )
    chain_count = idata["posterior"].sizes["chain"]
    axes[0].set(
        xlabel="BFMI", ylabel="chain", xlim=(0, None), ylim=(-0.5, chain_count - 0.5), yticks=range(chain_count)
    )
    axes[1].set_xlabel("centred energy")
    lines = [Line2D([], [], color=color) for color in (BLUE, ORANGE)]
    axes[1].legend(lines, ["marginal", "transition"], frameon=False, fontsize=9)
    return figure
