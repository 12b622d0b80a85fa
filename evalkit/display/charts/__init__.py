"""Figures of tables that are already aggregated. Importing this loads plotly."""

from evalkit.display.charts.distributions import distribution
from evalkit.display.charts.intervals import differences, scores, slices
from evalkit.display.charts.matrices import confusion, grid
from evalkit.display.charts.tradeoffs import frontier
from evalkit.display.charts.trends import trend
from evalkit.display.charts.usage import cost, errors, traffic

__all__ = [
    "confusion",
    "cost",
    "differences",
    "distribution",
    "errors",
    "frontier",
    "grid",
    "scores",
    "slices",
    "traffic",
    "trend",
]
