"""Failures of one call, and failures that every further call would share."""

import json
import re

from evalkit.models.providers.provider import Exchange

CHECK_SERVER = "Check that the server is up and the base URL is right."
# Providers give these with many statuses, so they are told by their codes and words.
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model\b|not a valid model"
    r"|\bmodel( \S+)? (not found|does not exist|not exist)|model identifier is invalid",
    re.IGNORECASE,
)
_WRONG_KEY = re.compile(
    r"API_KEY_INVALID|invalid_api_key|API key (not valid|expired)|(incorrect|invalid) API key",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit.balance|billing_(error|hard_limit|not_active)|budget_exceeded"
    r"|(spend|usage)_limit_(exceeded|reached)|specified (workspace )?API usage limits"
    r"|insufficient.(balance|credits)|credits are depleted|spending (cap|limit)"
    r"|used all available credits|requires billing|enable billing|BILLING_DISABLED",
    re.IGNORECASE,
)
_DAILY_QUOTA = re.compile(r'"quotaId": "\w*PerDay|, limit: 0\b')
_FLAGGED = re.compile(r"moderation|flagged|guardrail|content.(filter|policy)", re.IGNORECASE)
# OpenRouter's 402 for the credit that calls in flight have reserved, which passes with them.
_CREDIT_IN_FLIGHT = "in_flight_budget"


def status_of(failed: Exchange) -> int | None:
    """A failure's status. A gateway that has sent its headers can give it only in the body."""
    error = failed.body.get("error")
    code = error.get("code") if isinstance(error, dict) else None
    return code if failed.status == 200 and isinstance(code, int) else failed.status


def is_rate_limit(failed: Exchange) -> bool:
    """Whether a failure says only that there are too many calls at once."""
    status = status_of(failed)
    return status == 429 or (status == 402 and _CREDIT_IN_FLIGHT in str(failed.body))


def fatal_advice(failed: Exchange, *, has_worked: bool) -> str | None:
    """What to mend, if a failure is one that every further call would get too.

    Once the endpoint `has_worked`, a bare 403 or 404 is a firewall's or a router's word on one
    request.
    """
    status = status_of(failed) or 0
    said = f"{failed.error} {json.dumps(failed.body.get('error'))}"
    if status >= 500 or status == 0:
        return None
    if (status == 402 and not is_rate_limit(failed)) or _NO_CREDIT.search(said):
        return "Add credit to the account, or raise its quota or spending limit."
    if status == 429 and _DAILY_QUOTA.search(said):
        return "The day's quota is used up. Run again when it is renewed, or raise it."
    if (status >= 400 and _UNKNOWN_MODEL.search(said)) or (status == 404 and not has_worked):
        return f"Check the model's name, and the base URL, which is like {_usual_url(failed)}."
    is_barred = status == 403 and not (has_worked or _FLAGGED.search(said))
    if status == 401 or is_barred or _WRONG_KEY.search(said):
        variable = "".join(f", or set {name}" for name in failed.api.key_variables[:1])
        return f"Check the key: give your Model or client an api_key={variable}."
    return None


def _usual_url(failed: Exchange) -> str:
    return failed.api.default_url or "https://host/v1"
