"""Scoring a dataset's rows."""

from evalkit.api.rows import Rows


class Scoring(Rows):
    """Scoring a dataset's rows."""
