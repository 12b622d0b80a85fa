"""A dataset's charts and report."""

from evalkit.api.rows import Rows


class Plotting(Rows):
    """A dataset's charts and report."""
