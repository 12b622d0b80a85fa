"""Calling models: what to call, what it costs, and the cache and log of every call."""
