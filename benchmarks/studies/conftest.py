"""Importing tests/conftest.py gives the studies its environment variables and its `estimator` fixture."""

from conftest import estimator

__all__ = ["estimator"]
