"""Checks of an answer against an expected answer, a text or a pattern."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from evalkit.core.errors import InputError
from evalkit.core.metric import Metric
from evalkit.core.values import plain
from evalkit.evaluators.numerals import Number, read_number
from evalkit.evaluators.protocol import REQUIRED, Check, Score, check_choice, is_number, preload
from evalkit.evaluators.structure import normalized_json, parse_json, same_json
from evalkit.evaluators.text import (
    Extract,
    as_text,
    as_texts,
    checked_extract,
    compiled,
    extracted,
    listed,
    normalized,
    normalized_pattern,
    references,
    unpadded,
)


@dataclass(kw_only=True, eq=False)
class ExactMatch(Check):
    """Whether the output equals `expected`, or any item of it if that is a list.

    JSON text equals the dict or list that it spells.

    Attributes:
        ignore_case: Whether capitals count as small letters, and full-width forms as plain ones.
        spaces: "trim" ignores white space at both ends, "collapse" also treats each run of it as
            one space, "remove" ignores all of it, and "keep" none.
        ignore: Characters to leave out on both sides, such as ",$".
        extract: Finds the answer in the output: a function, or a pattern whose last match
            counts, by its first group if it has one. An output with no answer fails.
        extract_expected: Whether `extract` applies to `expected` too.
    """

    ignore_case: bool = False
    spaces: Literal["trim", "collapse", "remove", "keep"] = "trim"
    ignore: str = ""
    extract: Extract | None = None
    extract_expected: bool = False

    version = 2
    fault = "The answer is not the expected one."

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("spaces", self.spaces, ("trim", "collapse", "remove", "keep"))
        self.extract = checked_extract(self.extract)

    def __call__(self, output: Any, expected: Any) -> bool | Metric:
        answer = output if type(output) is str else as_text(output)
        if self.extract is not None:
            if (found := extracted(self.extract, answer, self.ignore_case)) is None:
                return Metric(False, reason="`extract` found no answer in the output.")
            answer = found
        elif type(expected) is str and type(output) is str and expected[:1] != "[":
            return self._normal(answer) == self._normal(expected)
        if isinstance(whole := listed(expected) or expected, dict | list | tuple):
            with suppress(ValueError):
                value, whole = normalized_json(parse_json(answer)), normalized_json(plain(whole))
                choices = whole if isinstance(value, dict) and isinstance(whole, list) else [whole]
                if any(same_json(value, choice) for choice in choices):
                    return True
        # A list that is compared with a list is one answer, not a choice of answers.
        options = [as_text(expected)] if isinstance(output, list | tuple) else references(expected)
        if isinstance(output, bool) and expected == str(output):  # As pandas writes it to CSV.
            return True
        if self.extract_expected:
            parts = (extracted(self.extract, option, self.ignore_case) for option in options)
            options = [part for part in parts if part is not None]
            if not options:
                raise ValueError("`extract` found no answer in `expected`.")
        return self._normal(answer) in map(self._normal, options)

    def _normal(self, text: str) -> str:
        if self.ignore_case or not text.isascii():
            text = normalized(text, self.ignore_case)
        if self.ignore:
            for character in normalized(self.ignore, self.ignore_case):
                text = text.replace(character, "")
        if self.spaces == "trim":
            return text.strip()
        if self.spaces == "keep":
            return text
        return (" " if self.spaces == "collapse" else "").join(text.split())


_ESCAPE = re.compile(r'\\["\\nrt]')


def _unescaped(escape: re.Match[str]) -> str:
    return str(parse_json(f'"{escape[0]}"'))


@dataclass(eq=False)
class Contains(Check):
    """Whether the output contains a text.

    Attributes:
        text: A text or several; by default the row's `expected`.
        require: Of several texts, whether "all" must be there or "any". By default all of
            `text`, but any of `expected`, where a list is a choice of answers.
        ignore_case: Whether capitals count as small letters, and full-width forms as plain ones.
    """

    text: str | Sequence[str] | None = None
    _: KW_ONLY
    require: Literal["all", "any"] | None = None
    ignore_case: bool = False

    version = 2
    fault = "The output lacks the text."

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.require is not None:
            check_choice("require", self.require, ("all", "any"))
        if self.text is not None and not (as_texts(self.text) and all(as_texts(self.text))):
            raise InputError("Every output contains the empty text. Give Contains some text.")

    def inputs(self) -> dict[str, Any]:
        return dict.fromkeys(["output", "expected"] if self.text is None else ["output"], REQUIRED)

    def __call__(self, output: Any, expected: Any = None) -> bool | Metric:
        answer = normalized(output if type(output) is str else as_text(output), self.ignore_case)
        if isinstance(output, dict | list | tuple):  # Its JSON has escapes that its texts have not.
            answer += "\0" + normalized(_ESCAPE.sub(_unescaped, as_text(output)), self.ignore_case)
        given = expected if self.text is None else self.text
        if type(given) is str and given[:1] not in ("", "["):
            return normalized(given, self.ignore_case) in answer
        if self.text is None:
            given = unpadded(expected) if (items := listed(expected)) is None else items
            if isinstance(expected, bool) and str(expected) in answer:
                given = str(expected)
        wanted = [normalized(text, self.ignore_case) for text in as_texts(given) if text]
        if not wanted:
            return Metric(None, reason="`expected` is empty, so any output would contain it.")
        return (all if self._requires_all() else any)(map(answer.__contains__, wanted))

    def _requires_all(self) -> bool:
        return self.require == "all" if self.require else self.text is not None


@dataclass(eq=False)
class Regex(Check):
    """Whether a regular expression, in Python's syntax, is found in the output.

    Attributes:
        pattern: The expression.
        full: Whether it must match the whole output.
        ignore_case: Whether capitals count as small letters, and full-width forms as plain ones.
    """

    pattern: str | re.Pattern[str]
    _: KW_ONLY
    full: bool = False
    ignore_case: bool = False

    version = 2
    fault = "The output does not match the pattern."

    def __post_init__(self) -> None:
        super().__post_init__()
        pattern = compiled(self.pattern, re.IGNORECASE if self.ignore_case else 0)
        self._compiled = normalized_pattern(pattern, self.ignore_case)

    def __call__(self, output: Any) -> bool:
        if type(output) is not str or not output.isascii():
            output = normalized(as_text(output), ignore_width=self.ignore_case)
        found = self._compiled.fullmatch(output) if self.full else self._compiled.search(output)
        return found is not None


@dataclass(eq=False)
class NumericMatch(Check):
    r"""Whether the answer is the expected number, or near it.

    The answer is the one that is marked, as by `\boxed{}`, `####` or "The answer is", or else the
    last number. It is read whole, as in -$1,234.50, 7,5, 2e-3, 3/4, 10³ or 5k, and compared
    exactly, not as a float. A formula, a pair, a time or a range is not a number: as the output
    it fails, and as `expected` it is an error. `MathMatch` compares those.

    Attributes:
        tolerance: The largest difference allowed.
        relative: The same, as a share of the expected number. The wider of the two counts.
        extract: Narrows the output first, as for `ExactMatch`.
    """

    tolerance: float = 0
    _: KW_ONLY
    relative: float = 0
    extract: Extract | None = None

    version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(is_number(limit) and limit >= 0 for limit in (self.tolerance, self.relative)):
            raise InputError("NumericMatch's tolerance and relative are numbers of 0 or more.")
        self.extract = checked_extract(self.extract)

    def __call__(self, output: Any, expected: Any) -> bool | Metric:
        options = expected if isinstance(expected, list | tuple) else listed(expected)
        wanted = [number for number in map(read_number, options or [expected]) if number]
        if not wanted:
            raise ValueError(
                f"`expected` is not one number: {as_text(expected)[-80:]!r}. "
                "For formulas, pairs and the like, use ek.MathMatch()."
            )
        found = read_number(extracted(self.extract, as_text(output)) if self.extract else output)
        if found is None:
            return Metric(False, reason="The answer is not one number.")
        if any(self._is_near(found, number) for number in wanted):
            return True
        shown = Decimal(found.value.numerator) / found.value.denominator  # A float could overflow.
        return Metric(False, reason=f"The answer is {shown:.17g} {found.unit or ''}".strip() + ".")

    def _is_near(self, found: Number, wanted: Number) -> bool:
        if found.has_other_unit(wanted):
            return False
        tolerance, relative = Fraction(str(self.tolerance)), Fraction(str(self.relative))
        if abs(found.value - wanted.value) <= max(tolerance, relative * abs(wanted.value)):
            return True
        # 25% is 25, where the question asked for a percentage, and is also 0.25.
        share, wanted_share = (n.value / 100 if n.unit == "%" else n.value for n in (found, wanted))
        return abs(share - wanted_share) <= relative * abs(wanted_share)


@dataclass(kw_only=True, eq=False)
class EditSimilarity(Score):
    """1 less the Levenshtein distance to `expected`, as a share of the longer text.

    Attributes:
        ignore_case: Whether capitals count as small letters, and full-width forms as plain ones.
    """

    ignore_case: bool = False

    version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        preload("rapidfuzz.distance")

    def __call__(self, output: Any, expected: Any) -> float | Metric:
        from rapidfuzz.distance import Levenshtein

        answer = normalized(as_text(output), self.ignore_case)
        wanted = [normalized(text, self.ignore_case) for text in references(expected)]
        if not wanted:
            return Metric(None, reason="`expected` is empty.")
        return max(Levenshtein.normalized_similarity(answer, reference) for reference in wanted)
