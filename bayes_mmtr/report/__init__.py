"""A fit in words: the summary, and the HTML page."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_mmtr.report.page import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    """Import on first use: the page needs Matplotlib, which a summary should not wait for."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.page"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
