"""Figures of tables that are already aggregated. Importing this loads plotly."""

from evalkit.display.charts.intervals import differences, scores
from evalkit.display.charts.matrices import confusion, grid
from evalkit.display.charts.trends import trend

__all__ = ["confusion", "differences", "grid", "scores", "trend"]
