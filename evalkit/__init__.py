"""Evaluate LLM applications from a notebook."""
