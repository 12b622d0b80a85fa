"""Calling models: the logging client, the response cache and prices."""
