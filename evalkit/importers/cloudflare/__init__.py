"""Pulling logs, feedback and saved datasets from Cloudflare AI Gateway's API."""
