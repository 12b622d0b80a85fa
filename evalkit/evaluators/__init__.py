"""The evaluator protocol and the built-in evaluators."""
