"""Summarizing and comparing a dataset."""

from evalkit.api.rows import Rows


class Statistics(Rows):
    """Summarizing and comparing a dataset."""
