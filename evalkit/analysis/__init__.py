"""Summaries and comparisons: DuckDB reduces, `stats` finishes."""
