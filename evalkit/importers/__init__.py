"""Turning other people's files into logs, results and cases."""
