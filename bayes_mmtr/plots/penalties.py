"""Plot the penalty tuning results of a penalised fit."""

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure

from bayes_mmtr.plots.heat_map import SEQUENTIAL_COLORMAP, HeatMap, create_nonnegative_norm
from bayes_mmtr.plots.layout import create_panels, set_title
from bayes_mmtr.plots.requirements import NotApplicable
from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.results.penalized import PenalizedFit
from bayes_mmtr.results.result import Fitted


def tuning(fit: Fitted) -> Figure:
    """Plot the tuning criterion and the number of non-zero entries for every evaluated pair of penalties."""
    method = fit.result_.method
    if not isinstance(method, PenalizedFit):
        raise NotApplicable("plots.tuning needs a penalised estimate, and a posterior has no penalties. Fit MMTR.")
    if len(method.tuning) == 1:
        raise NotApplicable("plots.tuning needs more than one pair of penalties, and this fit evaluated one.")
    criterion = method.criterion
    name = "cross-validated deviance" if criterion == "cv_deviance" else method.score_name
    scores = method.tuning[criterion]
    table = method.tuning.assign(excess=scores - scores.min()).replace(np.inf, np.nan)
    grid = table.pivot(index="lambda_l", columns="lambda_b").sort_index(ascending=False)
    excess, entry_counts = grid["excess"], grid["entries"].to_numpy(float)
    grid_axes = tuple(Axis(len(index), index.name, tuple(f"{value:.2g}" for value in index)) for index in excess.axes)
    heat_map = HeatMap(
        grid_axes, (np.clip(0.7 * grid_axes[1].size, 2.1, 7.0), min(2.4, 0.35 * grid_axes[0].size)), square=False
    )
    caption = f"Marked: the selected penalties, {method.penalties}."
    figure, axes = create_panels("Tuning the penalties", 2, heat_map.panel_size, caption, max_columns=1)
    is_selected = grid["chosen"].to_numpy(float) == 1
    norm = SymLogNorm(1, vmin=0, vmax=np.nan_to_num(excess).max(initial=1))
    heat_map.draw(axes[0], excess.to_numpy(), "YlGnBu", norm, is_selected)
    heat_map.draw(axes[1], entry_counts, SEQUENTIAL_COLORMAP, create_nonnegative_norm(entry_counts), is_selected)
    set_title(axes[0], f"Difference from the minimum {name}")
    set_title(axes[1], "Non-zero entries of B")
    return figure
