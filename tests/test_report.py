"""Test that the HTML report is self-contained and escapes user text."""

import base64
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr

from bayes_mmtr import MMTR, load, plots
from bayes_mmtr.report import write_report


class ParsedReport(HTMLParser):
    def __init__(self, fit, path):
        super().__init__()
        self.tags, self.text = [], []
        write_report(fit, path)
        self.feed(path.read_text(encoding="utf-8"))
        self.images = {attributes["alt"]: attributes["src"] for tag, attributes in self.tags if tag == "img"}

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.slow
def test_posterior_report_is_complete_and_self_contained(posterior_fit, tmp_path):
    page = ParsedReport(posterior_fit, tmp_path / "report.html")
    assert posterior_fit.summary() in page.text
    assert set(posterior_fit.coef_table().index) <= set(page.text)
    assert {"Probability of each rank", "Residuals", "Predictive checks", "Traces", "Energy"} <= page.images.keys()
    for source in page.images.values():
        assert base64.b64decode(source.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
    assert links == {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not any("url(" in text or "@import" in text for text in page.text)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.slow
def test_report_escapes_labels_and_omits_residuals_without_training_data(study, tmp_path):
    X = xr.DataArray(study.X, dims=("row", "<i>", "band"), coords={"<i>": ["<script>", "</pre><b>", "&amp; {{ 1 }}"]})
    with pytest.warns(UserWarning, match="did not converge"):
        MMTR(max_iter=1, tol=0).fit(X, study.y, study.groups).save(tmp_path / "fit.nc")
    fit = load(tmp_path / "fit.nc")
    page = ParsedReport(fit, tmp_path / "report.html")
    assert not {"script", "b", "i"} & {tag for tag, _ in page.tags}
    assert {"<script>, 0", "&amp; {{ 1 }}, 3", "Not converged", *fit.notices_} <= set(page.text)
    assert "Tuning the penalties" in page.images
    assert not {"Residuals", "Traces"} & page.images.keys()
    assert any("without its training data" in text for text in page.text)


def test_checks_come_first_and_covariate_table_is_truncated(study, tmp_path):
    covariates = np.random.default_rng(0).normal(size=(180, 20))
    y = study.y + 5 * covariates[:, 19] + 300 * (np.arange(180) == 0)
    with pytest.warns(UserWarning, match="check of tails"):
        fit = MMTR(max_rank=0, family="normal", group_noise=False).fit(study.X, y, study.groups, covariates=covariates)
    text = ParsedReport(fit, tmp_path / "report.html").text
    assert text.index(fit.checks().loc["tails", "advice"]) < text.index("Summed effects by axis 0")
    assert "Unpenalised terms: the 12 most significant of 21" in text and set(fit.covariate_names_) <= set(text)
    assert "9 less certain ones" in fit.summary() and fit.covariate_names_[19] in fit.summary()


@pytest.mark.slow
def test_plot_error_propagates_and_preserves_existing_report(map_fit, tmp_path, monkeypatch):
    def raise_plot_error(fit):
        raise ValueError("broken plot")

    monkeypatch.setattr(plots, "coefficients", raise_plot_error)
    (tmp_path / "report.html").write_text("original")
    with pytest.raises(ValueError, match="broken plot"):
        write_report(map_fit, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text() == "original"
