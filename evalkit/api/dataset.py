"""The one class for logs, results and history."""

from evalkit.api.exploring import Exploring
from evalkit.api.exporting import Exporting
from evalkit.api.overview import dataset_card
from evalkit.api.plotting import Plotting
from evalkit.api.scoring import Scoring
from evalkit.api.statistics import Statistics
from evalkit.core.interrupts import interruptible
from evalkit.display.cards import Card, Displayable


@interruptible
class Dataset(Statistics, Scoring, Exporting, Plotting, Exploring, Displayable):
    """A lazy filter over logs or results. It reads rows only when asked about them."""

    def _card(self) -> Card:
        return dataset_card(self._rows, self.name)
