"""Simulated errors beside the published ones, as Markdown tables, counts and a figure."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

CELL = ["design", "case", "m", "n"]
ERRORS = {"B": "B", "Lambda": "Λ", "Sigma1": "Σ1", "Sigma2": "Σ2"}
NAMES = {"paper": "`MMTR.paper()`", "map": "`MMTR()`", "laplace": "Laplace", "spike-slab": "Spike-and-slab"}
PUBLISHED_REPLICATIONS = 100


class Comparison:
    """`runs` has a row per replication, and `published` a row per cell."""

    def __init__(self, runs: pd.DataFrame, published: pd.DataFrame) -> None:
        self.published, grouped = published.set_index(CELL), runs.groupby(["estimator", *CELL])[list(ERRORS)]
        self.means, self.standard_errors = grouped.mean(), grouped.sem()
        self.estimators = [name for name in NAMES if name != "paper" and name in self.means.index]

    def get_best_published(self, error: str) -> pd.Series:
        """The paper's lowest error in each cell that has one."""
        return self.published.filter(regex=f"^(mmtr|rival)_{error}$").min(axis=1).dropna()

    def compute_ratio(self, estimator: str, error: str, reference: pd.Series) -> pd.Series:
        return (self.means.loc[estimator, error].reindex(reference.index) / reference).dropna()

    def _format_estimate(self, estimator: str, error: str, cell: tuple) -> str:
        """The mean, with its standard error in units of the last digit."""
        mean, standard_error = (table.loc[(estimator, *cell), error] for table in (self.means, self.standard_errors))
        digits = max(2, 1 - int(np.floor(np.log10(mean)))) + (error == "B")
        return f"{mean:.{digits}f} ({np.ceil(standard_error * 10**digits):.0f})"

    def format_table(self, error: str) -> str:
        """Each estimator beside the paper's own and its best. Losses to the best are in bold."""
        rows = [["Cell", "Paper's MMTR", "Paper's best", *(NAMES[name] for name in self.estimators)]]
        for cell, best in self.get_best_published(error).items():
            rows.append([_format_label(cell), f"{self.published.loc[cell, f'mmtr_{error}']:g}", f"{best:g}"])
            for name in self.estimators:
                mark = "**" * int(self.means.loc[(name, *cell), error] >= best)
                rows[-1].append(f"{mark}{self._format_estimate(name, error, cell)}{mark}")
        return _format_markdown(rows)

    def format_agreement(self) -> str:
        """`MMTR.paper()` beside the paper's figures for it, with the gap in combined standard errors."""
        rows = [["Cell", *(f"{ERRORS[e]}: {part}" for e in ("B", "Lambda") for part in ("paper", "ours", "gap"))]]
        for cell in self.means.loc["paper"].index:
            rows.append([_format_label(cell)])
            for error in ("B", "Lambda"):
                theirs, sd = self.published.loc[cell, [f"mmtr_{error}", f"mmtr_{error}_sd"]]
                ours, standard_error = (
                    table.loc[("paper", *cell), error] for table in (self.means, self.standard_errors)
                )
                gap = (ours - theirs) / np.sqrt(standard_error**2 + sd**2 / PUBLISHED_REPLICATIONS)
                rows[-1] += [f"{theirs:g}", self._format_estimate("paper", error, cell), f"{gap:+.1f}"]
        return _format_markdown(rows)

    def format_counts(self) -> str:
        """In how many cells each estimator is ahead."""
        oracle = 1.25 * self.published["oracle_B"].xs(6, level="m", drop_level=False).dropna()
        claims = [
            ("B, of the paper's best", "B", self.get_best_published("B")),
            ("Λ, of the paper's best, well specified", "Lambda", self.get_best_published("Lambda").loc[["mmtr"]]),
            (
                "Λ, of the paper's best, misspecified",
                "Lambda",
                self.get_best_published("Lambda").loc[["equicorrelated"]],
            ),
            *((f"{ERRORS[e]}, of the paper's MMTR", e, self.published[f"mmtr_{e}"].dropna()) for e in ERRORS),
            ("B, of 1.25 times the oracle, m = 6", "B", oracle),
        ]
        rows = [["Ahead in", "Cells", *(NAMES[name] for name in self.estimators)]]
        for claim, error, reference in claims:
            ahead = (str((self.compute_ratio(name, error, reference) < 1).sum()) for name in self.estimators)
            rows.append([claim, str(len(reference)), *ahead])
        return _format_markdown(rows)

    def plot_ratios(self) -> Figure:
        """Each error over the paper's best, with two standard errors."""
        figure = Figure(figsize=(10, 7), layout="constrained")
        positions = np.arange(len(self.published))
        for axes, error in zip(figure.subplots(1, 2, sharey=True), ("B", "Lambda"), strict=True):
            best = self.get_best_published(error)
            for k, name in enumerate(self.estimators):
                standard_error = 2 * self.standard_errors.loc[name, error].reindex(best.index) / best
                style = {"fmt": "os^"[k], "ms": 4, "elinewidth": 0.8, "label": NAMES[name].strip("`")}
                axes.errorbar(
                    self.compute_ratio(name, error, best), positions + (k - 1) / 5, xerr=standard_error, **style
                )
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set(title=f"Error in {ERRORS[error]}", xlabel="Ours over the paper's best (left of 1 is better)")
            axes.set_yticks(positions, [_format_label(cell) for cell in best.index])
            axes.set(xlim=(0, None), ylim=(len(positions), -1))
            axes.grid(axis="y", alpha=0.3)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        return figure


def _format_label(cell: tuple) -> str:
    design, case, m, n = cell
    return f"Case {case}, n = {n}, " + (f"m = {m}" if design == "mmtr" else "misspecified")


def _format_markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
