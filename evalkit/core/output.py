"""What a target returns when its answer alone is not the whole story."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

USAGE_FIELDS = ("cost", "tokens_in", "tokens_out")


@dataclass(frozen=True)
class Output:
    """A target's answer, with what it did on the way.

    Attributes:
        output: The answer.
        retrieved: The documents that were fetched, best first.
        tool_calls: The tools that were called, in order.
        messages: The whole conversation, as chat messages.
        metadata: Anything else; it joins the case's metadata.
        cost: In dollars. Like `tokens_in` and `tokens_out`, it is for calls that evalkit cannot
            see, such as another service's, and it takes the place of what evalkit counted.
    """

    output: Any
    _: KW_ONLY
    retrieved: Sequence[Any] | None = None
    tool_calls: Sequence[Any] | None = None
    messages: Sequence[Any] | None = None
    metadata: Mapping[str, Any] | None = None
    cost: float | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
