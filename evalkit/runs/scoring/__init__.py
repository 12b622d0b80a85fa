"""Turning evaluators and rows into metrics.

Scoring has two stages. A `bound` evaluator is called on rows, wherever those are, and gives plain
values. `grading` then makes rows of the metrics table of them, always in the user's own process.
The `scorer` holds both for a list of evaluators. A run gives it one row at a time, `stored` rows
come in `batches`, and a ranking's in `pairs`.
"""
