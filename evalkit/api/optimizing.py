"""Optimizing prompts."""

from evalkit.api.base import WorkspaceBase


class Optimizing(WorkspaceBase):
    """Optimizing prompts."""
