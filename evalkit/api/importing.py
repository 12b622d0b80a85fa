"""Importing logs and results."""

from evalkit.api.base import WorkspaceBase


class Importing(WorkspaceBase):
    """Importing logs and results."""
