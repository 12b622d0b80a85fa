"""Opening the explorer."""

from evalkit.api.base import WorkspaceBase
from evalkit.api.rows import Rows


class Exploring(Rows):
    """Exploring a dataset."""


class ExploringWorkspace(WorkspaceBase):
    """Exploring a workspace."""
