"""Writing a dataset to a file."""

from evalkit.api.rows import Rows


class Exporting(Rows):
    """Writing a dataset to a file."""
