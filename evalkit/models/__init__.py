"""Calling models: what to call, what it costs, and the cache and log of every call."""

from evalkit.models.context import log_context, log_id
from evalkit.models.errors import BudgetError, CallError, EndpointError, StopError
from evalkit.models.model import Model
from evalkit.models.prices import Price
from evalkit.models.prompt import Prompt

__all__ = [
    "BudgetError",
    "CallError",
    "EndpointError",
    "Model",
    "Price",
    "Prompt",
    "StopError",
    "log_context",
    "log_id",
]
