"""The Python in the README and the manual runs as written, with short chains."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from dense import compute_relative_error
from marks import NO_OPTIONAL_TERMS

import bayes_mmtr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}

# What each page says that its code finds, given the names that the code defines and what it printed.
CLAIMS = {
    "README.md": lambda v, out: "Entries of B that matter" in out and Path("coefficients.png").stat().st_size > 10_000,
    "answers.md": lambda v, out: (
        v["window"]["lower"] < v["data"].truth.coef[1, 1:3].sum() < v["window"]["upper"]
        and v["search"].best_params_ == {"max_rank": 2}
    ),
    "api.md": lambda v, out: min(map(float, re.findall(r"-?\d\.\d+", out))) > 0.9,
    "command-line.md": lambda v, out: v["data"].X.shape == (9337, 5, 6) and "origin (3 labels" in out,
    "from-r.md": lambda v, out: compute_relative_error(v["fit"].coef_, v["data"].truth.coef) < 0.05,
    "guide.md": lambda v, out: 0.85 < v["inside"].mean() < 0.95 and np.mean((v["predicted"] - v["test"].y) ** 2) < 430,
    "terms.md": lambda v, out: (
        1 < v["fit"].cluster_variances_["item"] < 8 and abs(v["fit"].serial_correlation_ - 0.6) < 0.2
    ),
    "worked-study.md": lambda v, out: (
        list(v["by_channel"].query("matters").index) == ["Pz"]
        and v["window"]["lower"] < v["B"][2, 4:9].sum() < v["window"]["upper"]
        and v["fit"].checks()["holds"].all()
        and v["fit"].ranks_ == (1, 1)
        and np.corrcoef(v["scores"]["estimate"], v["strength"])[0, 1] > 0.8
    ),
    "plots.md": lambda v, out: Path("report.html").read_text(encoding="utf-8").count("<img") >= 4,
}

# Settings that shorten a page's fits, by estimator. The README's page covers some optional terms on the flights.
SHORT_RUN = {"chains": 2, "warmup": 40, "draws": 25, "max_draws": 25, "n_jobs": 1}
NO_COSTLY_TERMS = {"time_effect": False, "white_noise": False, "random_slopes": False}
SETTINGS = {
    "README.md": {
        "MMTR": NO_COSTLY_TERMS,
        "BayesianMMTR": NO_COSTLY_TERMS
        | {"max_rank": 0, "serial": True, "shared_matrix": True, "diffuse_slopes": True},
    },
    "guide.md": dict.fromkeys(("MMTR", "BayesianMMTR"), NO_OPTIONAL_TERMS | {"max_rank": 2}),
    "plots.md": {"BayesianMMTR": {"max_rank": 0}},
}


def select_first_days(flights):
    rows = np.flatnonzero(flights.date < np.unique(flights.date)[40])
    return replace(flights, **{name: getattr(flights, name)[rows] for name in ("X", "y", "groups", "date")})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_code_runs_and_finds_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(vars(bayes_mmtr), "BayesianMMTR", partial(bayes_mmtr.BayesianMMTR, **SHORT_RUN))
    for name, settings in SETTINGS.get(page, {}).items():
        monkeypatch.setitem(vars(bayes_mmtr), name, partial(getattr(bayes_mmtr, name), **settings))
    if page == "README.md":  # its claim needs no figure, and the guide's test fits all the flights
        monkeypatch.setattr(bayes_mmtr.datasets, "flights", partial(select_first_days, bayes_mmtr.datasets.flights()))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(CODE[page]), names := {})
    assert CLAIMS[page](names, capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3\.14 .*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
