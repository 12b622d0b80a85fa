"""Writing a dataset to a file."""

from pathlib import Path

from evalkit.api.rows import Rows
from evalkit.importers.export import export
from evalkit.importers.files import PathLike


class Exporting(Rows):
    """Writing a dataset to a file."""

    def export(self, path: PathLike) -> Path:
        """Write the rows, with their metrics, to a file, and return its path.

        Every format imports back to equal rows. In CSV and Excel, text that a spreadsheet
        would run as a formula stays text.

        >>> ws.results.where(execution="v2").export("v2.parquet")

        Args:
            path: Ends in .parquet, .jsonl, .csv, .tsv or .xlsx; text may be gzipped with .gz.
                A file that is there is replaced once the new one is whole.
        """
        return export(self._rows, path)
