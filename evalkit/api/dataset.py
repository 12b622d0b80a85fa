"""The one class for logs, results and history."""

from evalkit.api.exploring import Exploring
from evalkit.api.exporting import Exporting
from evalkit.api.plotting import Plotting
from evalkit.api.scoring import Scoring
from evalkit.api.statistics import Statistics


class Dataset(Statistics, Scoring, Exporting, Plotting, Exploring):
    """A lazy filter over logs or results. It reads rows only when asked about them."""
