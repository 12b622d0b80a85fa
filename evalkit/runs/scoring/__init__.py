"""Turning evaluators and rows into metrics.

A `scorer` holds one of the `steps` for each evaluator, and makes `records` of what they return.
A run gives it one row at a time. `stored` rows come in `batches`, and a ranking's in `pairs`.
"""
