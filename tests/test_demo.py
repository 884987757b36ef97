"""Test the demo with estimator settings that keep the fits short."""

import re

import pytest
from marks import NO_OPTIONAL_TERMS
from matplotlib.image import imread

from bayes_mmtr import MMTR, BayesianMMTR
from bayes_mmtr.cli import demo


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:The rank of axis")
def test_demo_outperforms_ridge_and_writes_results(tmp_path, capsys):
    posterior = BayesianMMTR(chains=2, warmup=60, draws=60, max_rank=2, **NO_OPTIONAL_TERMS)
    demo.run_flights_demo(tmp_path / "demo", False, MMTR(max_rank=2, **NO_OPTIONAL_TERMS), posterior)
    output = capsys.readouterr().out
    assert posterior.summary() in output
    assert "7,425 rows" in output  # the held-out days stay out of the fit
    ridge_error = float(re.search(r"ridge, ignoring groups +([\d.]+)", output)[1])
    assert 440 < ridge_error < 460
    for name in ("penalised estimate", "posterior"):
        error, coverage = map(float, re.search(rf"{name} +([\d.]+) +([\d.]+)%", output).groups())
        assert error < 0.95 * ridge_error
        assert 92 < coverage < 98
    assert posterior.summary() in (tmp_path / "demo" / "summary.txt").read_text(encoding="utf-8")
    for name in ("coefficients", "ranks", "covariances", "trace", "energy"):
        assert imread(tmp_path / "demo" / f"{name}.png").std() > 0.05
        assert f"{name}.png" in output


@pytest.mark.slow
def test_subprocess_failure_reports_exit_code():
    with (
        demo._fit_in_subprocess(MMTR(max_rank=-1)) as wait_for_estimate,
        pytest.raises(ChildProcessError, match="exited with code 1 before returning a result"),
    ):
        wait_for_estimate()
