"""Logging a client's calls."""

from evalkit.api.base import WorkspaceBase


class Logging(WorkspaceBase):
    """Logging a client's calls."""
