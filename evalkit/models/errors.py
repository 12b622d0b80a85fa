"""Failures of one call, and failures that every further call would share."""

import re

from evalkit.core.errors import EvalkitError

CHECK_SERVER = "Check that the server is up and the base URL is right."
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model\b|not a valid model"
    r"|\bmodel( \S+)? (not found|does not exist|not exist)",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance", re.IGNORECASE)
_FLAGGED = re.compile(r"moderation|flagged|guardrail|content.(filter|policy)", re.IGNORECASE)


class CallError(EvalkitError):
    """One call failed. Others may still succeed.

    Attributes:
        status: The HTTP status, or None if no reply came.
        transient: Whether the endpoint was busy or down, rather than the request at fault.
    """

    def __init__(self, message: str, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient


class StopError(EvalkitError):
    """There is no point in making more calls. What has finished is kept."""


class EndpointError(StopError):
    """The key is wrong, the model unknown, the credit used up or the endpoint down."""


class BudgetError(StopError):
    """The next call could take the spending over `budget_usd`."""


def fatal_advice(status: int | None, error: str, *, has_worked: bool) -> str | None:
    """What to mend, if an HTTP error is one that every further call would get too.

    Once the endpoint `has_worked`, a bare 403 or 404 is a firewall's or a router's word on one
    request.
    """
    unknown_model = status in (400, 403, 404, 422) and _UNKNOWN_MODEL.search(error)
    if unknown_model or (status == 404 and not has_worked):
        return "Check the model's name, and the base URL, which usually ends in /v1."
    if status == 401 or (status == 403 and not (has_worked or _FLAGGED.search(error))):
        return "Check the key: give your Model or client an api_key=, or set OPENAI_API_KEY."
    if status == 402 or (status in (400, 429) and _NO_CREDIT.search(error)):
        return "Add credit to the account, or raise its quota."
    return None
