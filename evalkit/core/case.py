"""One test input with what is known about it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from evalkit.core.errors import InputError
from evalkit.core.files import File, to_inline
from evalkit.core.values import is_missing, several, to_json, to_text

CONTENT_FIELDS = ("input", "expected", "context", "expected_tool_calls", "goal")
# What `to_cases` says of the traffic behind a case. More traffic does not make it another case.
TIMES_ASKED, REPLAYED_SESSION = "times_asked", "previous_session_id"
# What a case set says of where a case is kept, which does not make it another case either.
CASE_SET, CASE_SET_VERSION = "case_set", "case_set_version"
SOURCE_FIELDS = ("source_table", "source_id")


@dataclass(frozen=True)
class Case:
    """A case, with its values as the user gave them."""

    scenario: str
    version: str
    input: Any = None
    expected: Any = None
    context: Any = None
    expected_tool_calls: Any = None
    goal: Any = None
    tags: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """Build a case from a dict. Fields that are not ours become metadata."""
        given = {str(key): value for key, value in record.items() if not is_missing(value)}
        content = {name: given.pop(name, None) for name in CONTENT_FIELDS}
        name = given.pop("scenario", "")
        tags = given.pop("tags", ())
        metadata = given.pop("metadata", {})
        if not isinstance(metadata, Mapping):
            raise InputError(f"A case's metadata must be a dict, not {metadata!r}.")
        metadata = {**metadata, **given}
        version = case_version(content, lasting_metadata(metadata))
        return cls(
            scenario=to_text(name) or case_name(version),
            version=version,
            tags=tuple(map(str, several(tags))),
            metadata=metadata,
            **content,
        )


def lasting_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a case's metadata that tells it from other cases."""
    passing = [TIMES_ASKED, REPLAYED_SESSION]
    if CASE_SET_VERSION in metadata:
        passing += [CASE_SET, CASE_SET_VERSION, *SOURCE_FIELDS]
    return {key: value for key, value in metadata.items() if key not in passing}


def case_version(content: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    """A digest of a case's content, followed by one of its metadata if it has any.

    Two results are about the same content when one's version starts with the other's. So an
    imported result, whose file cannot tell the case's metadata from the result's, still pairs.
    Files count as their data URLs, so that a case is the same once it has been stored.
    """
    version = _digest("\x1f".join(content_text(content.get(name)) for name in CONTENT_FIELDS))
    if not metadata:
        return version
    return f"{version}-{_digest(to_inline(to_json(metadata, sort_keys=True)))}"


def case_name(version: str) -> str:
    """The name of a case that was given none."""
    return f"case-{_digest(version)}"


def content_text(value: Any) -> str:
    """One field of a case as it is digested."""
    if value is None:
        return ""
    text = value.reference if type(value) is File else to_text(value, sort_keys=True)
    return to_inline(text or "")


def _digest(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()[:16]
