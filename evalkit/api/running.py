"""Running cases in executions."""

from evalkit.api.base import WorkspaceBase


class Running(WorkspaceBase):
    """Running cases in executions."""
