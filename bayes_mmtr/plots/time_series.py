"""Plot the time effect that all groups share."""

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from bayes_mmtr.model.terms import TIME, TimeEffect
from bayes_mmtr.model.terms.serial import TICKS_PER_GAP
from bayes_mmtr.plots.curves import draw_band
from bayes_mmtr.plots.fixed_effects import get_response_scale_name
from bayes_mmtr.plots.layout import BLUE, create_panels, truncate_label
from bayes_mmtr.plots.requirements import NotApplicable
from bayes_mmtr.preprocessing.settings import validate_level
from bayes_mmtr.results.result import Fitted

MAX_MARKED_TIMES = 120
# A fit stores durations like dates, as days since 1970-01-01. Times that start this close to 0 are drawn as days.
MAX_DURATION_ORIGIN = 365


def time_effect(fit: Fitted, *, level: float = 0.95) -> Figure:
    """Plot the shared time effect at the training times, with pointwise intervals.

    Each draw is centred at its mean over the times. That mean is confounded with the intercept, and its uncertainty
    would hide the changes over time.
    """
    result = fit.result_
    validate_level(level)
    if (term := result.model.find_term(TimeEffect)) is None:
        raise NotApplicable("plots.time_effect needs a time effect, and this fit has none. Set time_effect=True.")
    times = term.origin + result.predictor.levels[TIME].to_numpy() * term.gap / TICKS_PER_GAP
    states = result.predictor.get_states(term.name, times, slice(None))
    means, draws = (values - values.mean(axis=-1, keepdims=True) for values in (states.means, states.draws))
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    has_markers = len(times) <= MAX_MARKED_TIMES
    caption = f"Centred at its mean over time. Band: pointwise {level:.0%} intervals."
    caption += " Dots: the times in the data." * has_markers
    figure, (ax,) = create_panels("Time effect shared by all groups", 1, (8.0, 2.8), caption)
    label = truncate_label(term.source or "time", 40)
    if term.source is not None or (result.schema.has_dates and abs(term.origin) > MAX_DURATION_ORIGIN):
        times = pd.to_datetime(times, unit="D").round("ms").to_numpy()
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=9))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    elif result.schema.has_dates:
        label += ", in days"
    draw_band(ax, times, pd.DataFrame({"estimate": means, "lower": lower, "upper": upper}))
    if has_markers:
        ax.scatter(times, means, s=12, color=BLUE, linewidths=0, zorder=3)
    ax.set_xlabel(label, parse_math=False)
    ax.set_ylabel(f"change in {get_response_scale_name(result)}")
    return figure
