"""Fit both estimators to New York's weather and flight delays, and score them on held-out days."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_mmtr import plots
from bayes_mmtr.data.atomic import write_atomically
from bayes_mmtr.datasets import Flights, flights
from bayes_mmtr.estimators.bayesian import BayesianMMTR
from bayes_mmtr.estimators.penalized import MMTR

PLOTS: tuple[Callable[..., Figure], ...]
PLOTS = (plots.coefficients, plots.ranks, plots.covariances, plots.trace, plots.energy)
INTRODUCTION = """\
Which weather delays flights from New York, and do airlines differ?
  A row is one carrier at one airport on one day of 2013, and a group is a carrier at an airport.
  y is the mean arrival delay in minutes. X is that day's weather in four-hour blocks: humidity (%),
  precipitation (√inches), temperature (°F), visibility (miles) and wind (mph).
  Residuals are correlated within a day, so the date has a crossed random intercept.
  Further terms, such as a time effect across dates, are selected automatically; the summary lists them.
  Days from the 25th of each month are held out, and predicted from the weather and the group alone.
"""


def compute_test_scores(data: Flights, fits: dict[str, MMTR | BayesianMMTR]) -> pd.DataFrame:
    """Return the test mean squared error and 95% interval coverage of ridge regression and of each of `fits`."""
    test, y, entries = data.test, data.y[data.test], data.X.values.reshape(len(data.y), -1)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.geomspace(0.1, 1e4, 21))).fit(entries[~test], data.y[~test])
    scores = {"ridge, ignoring groups": (np.mean((ridge.predict(entries[test]) - y) ** 2), np.nan)}
    for name, fit in fits.items():
        lower, upper = fit.predict_interval(data.X[test], data.groups[test]).T
        error = np.mean((fit.predict(data.X[test], data.groups[test]) - y) ** 2)
        scores[name] = (error, np.mean((lower <= y) & (y <= upper)))
    return pd.DataFrame.from_dict(scores, "index", columns=["mean squared error", "95% interval coverage"])


def _describe_scores(scores: pd.DataFrame, row_count: int) -> str:
    table = scores.rename(index="  {}".format).to_string(formatters=["{:.1f}".format, "{:.1%}".format], na_rep="")
    return f"Prediction of the {row_count:,} held-out rows\n{table}"


def _describe_agreement(estimate: MMTR, posterior: BayesianMMTR) -> str:
    estimate_selection, posterior_selection = (
        fit.coef_table().query("kind == 'entry'")["selected"] for fit in (estimate, posterior)
    )
    return (
        f"The penalised estimate, for comparison{'' if estimate.converged_ else ' (NOT converged)'}\n"
        f"  Ranks {estimate.ranks_}. It selects {estimate_selection.sum()} entries, "
        f"including {(estimate_selection & posterior_selection).sum()} of the {posterior_selection.sum()} above."
    )


def _fit_training_rows(estimator: MMTR | BayesianMMTR, data: Flights) -> None:
    train = ~data.test
    estimator.fit(data.X[train], data.y[train], data.groups[train], clusters={"date": data.date[train]})


def _fit_and_send(estimate: MMTR, connection: Connection) -> None:
    """Fit `estimate` with no output, and send it back. Its notices are in its summary."""
    with warnings.catch_warnings(action="ignore"):
        _fit_training_rows(estimate.set_params(progress=False), flights())
    connection.send(estimate)


@contextmanager
def _fit_in_subprocess(estimate: MMTR) -> Iterator[Callable[[], MMTR]]:
    """Yield a function that waits for the fitted `estimate`. The subprocess is killed on exit, even on Ctrl-C.

    A process pool's queues use named semaphores, which leak with a warning on Ctrl-C. A pipe uses none.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_fit_and_send, args=(estimate, sender))
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child inherits this, and prints no traceback
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    sender.close()

    def receive_estimate() -> MMTR:
        try:
            return receiver.recv()
        except EOFError as error:
            process.join()
            raise ChildProcessError(
                f"The subprocess that fits the penalised estimate exited with code {process.exitcode} before returning "
                "a result. See its traceback above; a negative code is the signal that terminated it."
            ) from error

    try:
        yield receive_estimate
    finally:
        process.kill()
        process.join()


def run_flights_demo(
    output_directory: Path, progress: bool | None, estimate: MMTR | None = None, posterior: BayesianMMTR | None = None
) -> None:
    """Fit both estimators (with default settings if None), print the results and write them to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    data, estimate, posterior = flights(), estimate or MMTR(), posterior or BayesianMMTR()
    print(INTRODUCTION, flush=True)
    # The posterior starts on one core, so the penalised fit runs concurrently on another.
    with _fit_in_subprocess(estimate) as wait_for_estimate:
        _fit_training_rows(posterior.set_params(progress=progress), data)
        estimate = wait_for_estimate()
    fits: dict[str, MMTR | BayesianMMTR] = {"penalised estimate": estimate, "posterior": posterior}
    scores = _describe_scores(compute_test_scores(data, fits), data.test.sum())
    results_text = "\n\n".join([posterior.summary(), _describe_agreement(estimate, posterior), scores])
    print(results_text, flush=True)
    with write_atomically(output_directory / "summary.txt") as temporary_path:
        temporary_path.write_text(f"{INTRODUCTION}\n{results_text}\n\n{estimate.summary()}\n", encoding="utf-8")
    names = [f"{plot.__name__}.png" for plot in PLOTS]
    for plot, name in zip(PLOTS, names, strict=True):
        with write_atomically(output_directory / name) as temporary_path:
            plot(posterior).savefig(temporary_path, dpi=120)
    print(f"\nWrote to {output_directory}: summary.txt, {', '.join(names)}")
