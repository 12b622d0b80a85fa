"""Checks of answers that are JSON."""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any, cast

import numpy as np

from evalkit.core.errors import InputError, suggest
from evalkit.core.metric import Metric
from evalkit.core.values import plain, to_json
from evalkit.evaluators.protocol import Check, Score, is_number
from evalkit.evaluators.text import as_texts, normalized, parse_cell

_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)
_NOT_JSON = "The output is not JSON."
_NO_OBJECT = object()
_JSON_START = re.compile(r'[ \t\n\r]*(?:[\[{"\d-]|true|false|null)')


def parse_json(value: Any, *, allow_fence: bool = False) -> Any:
    """Text parsed as strict JSON, or any other value in JSON's types.

    Raises:
        ValueError: If it is not JSON.
    """
    if value is not None and not isinstance(value, str):
        return plain(value)
    text = unfenced(value or "") if allow_fence else value or ""
    try:
        return _DECODER.decode(text)
    except RecursionError:  # From a model that is stuck on "[".
        raise ValueError("It is nested too deeply.") from None


def unfenced(text: str) -> str:
    """Text without the Markdown code fence around the whole of it."""
    match = _FENCE.fullmatch(text)
    return match[1] if match else text


def normalized_json(value: Any) -> Any:
    """A JSON value with its keys and texts `normalized`."""
    if isinstance(value, dict):
        return {normalized(key): normalized_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [normalized_json(item) for item in value]
    return normalized(value) if isinstance(value, str) else value


def _equal(left: Any, right: Any) -> bool:
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def same_json(
    left: Any, right: Any, equal: Callable[[Any, Any], bool] = _equal, ignore_order: bool = False
) -> bool:
    """Equality as JSON has it: 1 is 1.0, but true is not 1.

    A null field equals an absent one, since Parquet gives each dict the fields of every other row.

    Args:
        left: A value.
        right: Another.
        equal: Compares what is no object or list.
        ignore_order: Whether the items of lists may be paired in any order.
    """

    def same(one: Any, other: Any) -> bool:
        return same_json(one, other, equal, ignore_order)

    if isinstance(left, dict) and isinstance(right, dict):
        return all(same(left.get(key), right.get(key)) for key in left.keys() | right.keys())
    if not (isinstance(left, list) and isinstance(right, list)):
        return equal(left, right)
    if len(left) != len(right) or not ignore_order or len(left) < 2:
        return len(left) == len(right) and all(map(same, left, right))
    from scipy.optimize import linear_sum_assignment

    # Within a tolerance an item may fit several, so the first that fits will not do.
    fits = np.array([[same(one, other) for other in right] for one in left])
    return bool(fits[linear_sum_assignment(fits, maximize=True)].all())


def json_key(value: Any) -> Hashable:
    """What to look a JSON value up by: two have the same key just if they are `same_json`."""
    if isinstance(value, dict):
        return frozenset((key, json_key(item)) for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return tuple(map(json_key, value))
    return (bool, value) if isinstance(value, bool) else cast(Hashable, value)


@dataclass(kw_only=True, eq=False)
class ValidJson(Check):
    """Whether the output is strict JSON.

    Attributes:
        allow_fence: Whether a Markdown code fence around it is forgiven.
    """

    allow_fence: bool = False

    fault = _NOT_JSON

    def __call__(self, output: Any) -> bool:
        if type(output) is str and not self.allow_fence and not _JSON_START.match(output):
            return False  # Much quicker than the parser's exception.
        try:
            parse_json(output, allow_fence=self.allow_fence)
        except ValueError:
            return False
        return True


@dataclass(eq=False)
class JsonSchema(Check):
    """Whether the output is JSON that fits a schema. A `$ref` to an address is never fetched.

    Attributes:
        schema: A JSON Schema as a dict, a `response_format` that holds one, or a pydantic model,
            whose validators run too.
        allow_fence: Whether a Markdown code fence around the JSON is forgiven.
    """

    schema: Any
    _: KW_ONLY
    allow_fence: bool = False

    def __post_init__(self) -> None:
        import jsonschema

        super().__post_init__()
        self._model = self.schema if hasattr(self.schema, "model_json_schema") else None
        if self._model is not None:
            self.schema = self._model.model_json_schema()
        if not isinstance(self.schema, dict):
            raise InputError(f"JsonSchema takes a dict or a pydantic model, not {self.schema!r}.")
        for wrapper in ("json_schema", "schema"):
            if isinstance(self.schema.get(wrapper), dict):
                self.schema = self.schema[wrapper]
        dialect = jsonschema.validators.validator_for(self.schema)
        if self.schema and not self.schema.keys() & dialect.VALIDATORS.keys():
            raise InputError(
                f"Any JSON would fit this schema, since none of {list(self.schema)} is a rule. "
                'Write it as {"type": "object", "properties": {...}, "required": [...]}.'
            )
        try:
            dialect.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise InputError(f"The schema is wrong at {error.json_path}: {error.message}") from None

    def __call__(self, output: Any) -> bool | Metric:
        import jsonschema
        import referencing

        try:
            value = parse_json(output, allow_fence=self.allow_fence)
        except ValueError:
            return Metric(False, reason=_NOT_JSON)
        dialect = jsonschema.validators.validator_for(self.schema)
        # A model has its own idea of formats: its datetime needs no time zone.
        formats = dialect.FORMAT_CHECKER if self._model is None else None
        validator = dialect(self.schema, registry=referencing.Registry(), format_checker=formats)
        if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            return Metric(False, reason=f"{error.json_path}: {error.message[:300]}")
        return self._model is None or _fits_model(self._model, value)


@dataclass(eq=False)
class JsonMatch(Score):
    """The share of the fields of `expected` that the output has right.

    Nested objects count field by field, and a list counts as one value. A null field is the same
    as an absent one, so leaving it out earns nothing, and filling it in is wrong.

    Attributes:
        fields: The fields that count, such as "address.city" or "address"; by default all.
            One that `expected` lacks is an error.
        allow_extra: Whether fields that were not expected are forgiven.
        allow_fence: Whether a Markdown code fence around the JSON is forgiven.
        ignore_case: Whether texts may differ in letter case. The fields' names may not.
        tolerance: The largest difference allowed between numbers.
        relative: The same, as a share of the expected number.
        ignore_order: Whether a list's items may come in any order.
        by_field: Whether each field gets a pass/fail metric too, such as `json_match.address.city`.
    """

    fields: Sequence[str] | None = None
    _: KW_ONLY
    allow_extra: bool = True
    allow_fence: bool = False
    ignore_case: bool = False
    tolerance: float = 0
    relative: float = 0
    ignore_order: bool = False
    by_field: bool = False
    threshold: float | None = 1

    version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields is not None and not self.fields:
            raise InputError("Give JsonMatch at least one field, or leave `fields` out for all.")
        if self.fields is not None and not isinstance(self.fields, str):
            self.fields = list(self.fields)
        if not all(is_number(limit) and limit >= 0 for limit in (self.tolerance, self.relative)):
            raise InputError("JsonMatch's tolerance and relative are numbers of 0 or more.")
        if self.by_field:
            self.scale = None  # Or each field's pass or fail would be stored as a score.

    def metric_names(self) -> list[str] | None:  # type: ignore[override]
        return None if self.by_field else [self.name]

    def __call__(self, output: Any, expected: Any) -> Metric | list[Metric]:
        reference = parse_cell(expected) if isinstance(expected, str) else expected
        expected_fields = dict(_leaves(normalized_json(plain(reference))))
        for name in as_texts(self.fields or []):
            if not any(_is_within(path, name) for path in expected_fields):
                known = suggest(name, map(".".join, expected_fields))
                raise ValueError(f"`expected` has no field {name!r}. {known}")
        wanted = self._chosen(expected_fields)
        try:
            answer = normalized_json(parse_json(output, allow_fence=self.allow_fence))
        except ValueError:
            return self._metrics(0, _NOT_JSON, dict.fromkeys(wanted, _NOT_JSON))
        right, wrong = 0, {}
        for path, value in wanted.items():
            found = _at(answer, path)
            if value is None and found is None and path:
                continue
            if same_json(found, value, self._equal, self.ignore_order):
                right += 1
            else:
                shown = f"{to_json(found)[:80]}, not {to_json(value)[:80]}"
                shown = "missing" if found is None or found is _NO_OBJECT else shown
                wrong[path] = f"{'.'.join(path) or 'the value'} is {shown}"
        faults = list(wrong.values())
        if not self.allow_extra:
            # What stands above or below an expected field has been judged with that field.
            faults += [
                f"{'.'.join(path)} is not expected"
                for path, value in self._chosen(dict(_leaves(answer))).items()
                if value is not None
                and not any(path[: len(other)] == other[: len(path)] for other in wanted)
            ]
        share = right / (right + len(faults)) if faults else 1.0
        return self._metrics(share, "; ".join(faults[:10]) or None, dict.fromkeys(wanted) | wrong)

    def _metrics(
        self, share: float, reason: str | None, faults: Mapping[tuple[str, ...], str | None]
    ) -> Metric | list[Metric]:
        if not self.by_field:
            return Metric(share, reason=reason)
        fields = (
            Metric(fault is None, name=".".join((self.name, *path)), reason=fault)
            for path, fault in faults.items()
            if path
        )
        return [Metric(share, name=self.name, reason=reason, scale=(0, 1)), *fields]

    def _equal(self, found: Any, wanted: Any) -> bool:
        if self.ignore_case and isinstance(found, str) and isinstance(wanted, str):
            return normalized(found, ignore_case=True) == normalized(wanted, ignore_case=True)
        numbers = (found, wanted, self.tolerance, self.relative)
        if (self.tolerance or self.relative) and all(type(n) in (int, float) for n in numbers[:2]):
            if math.inf in (abs(found), abs(wanted)):
                return _equal(found, wanted)
            # In decimal, so that 1.1 is within 0.1 of 1.
            given, right, tolerance, relative = (Fraction(str(number)) for number in numbers)
            return abs(given - right) <= max(tolerance, relative * abs(right))
        return _equal(found, wanted)

    def _chosen(self, leaves: dict[tuple[str, ...], Any]) -> dict[tuple[str, ...], Any]:
        if self.fields is None:
            return leaves
        names = as_texts(self.fields)
        return {path: v for path, v in leaves.items() if any(_is_within(path, n) for n in names)}


def _fits_model(model: Any, value: Any) -> bool | Metric:
    import pydantic

    try:
        model.model_validate_json(json.dumps(value))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("$", *first["loc"])))
        return Metric(False, reason=f"{where}: {first['msg'][:300]}")
    return True


def _is_within(path: tuple[str, ...], field: str) -> bool:
    return f"{'.'.join(path)}.".startswith(f"{normalized(field)}.")


def _at(value: Any, path: tuple[str, ...]) -> Any:
    """A field's value: None if it is left out, and `_NO_OBJECT` if its parent is no object."""
    for depth, key in enumerate(path):
        if not isinstance(value, dict):
            return None if value is None and depth else _NO_OBJECT
        value = value.get(key)
    return value


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}.")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
