"""Readers that present a file as a table in DuckDB, with every value as it was typed."""
