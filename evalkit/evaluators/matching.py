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
from evalkit.evaluators.numerals import last_number
from evalkit.evaluators.protocol import REQUIRED, Check, Score, check_choice, is_number, preload
from evalkit.evaluators.structure import parse_json, same_json
from evalkit.evaluators.text import (
    Extract,
    as_text,
    as_texts,
    checked_extract,
    compiled,
    extracted,
    listed,
    references,
    sql_is_plain,
    sql_is_text,
)
from evalkit.store.sql import literal

# Syntax that RE2, which DuckDB uses, reads as Python does.
_ESCAPE = r"\\[dDwWsSnrt!-/:-@\[-`{-~]"
_PORTABLE = re.compile(
    rf"""(?: {_ESCAPE} | \\[bA]
           | \[\^?+(?:{_ESCAPE}|[^\\\[\]])+\]
           | \((?:\?:|\?P<[a-z_]+>|(?!\?))
           | (?:[*+?]|\{{(?:0|[1-9]\d?)(?:,(?:[1-9]\d?)?)?\}})\??+(?![*+?{{])
           | [^\\\[(*+?{{] )*""",
    re.VERBOSE,
)
_SQL_MAY_BE_LIST = "starts_with(expected, '[')"


@dataclass(kw_only=True, eq=False)
class ExactMatch(Check):
    """Whether the output equals `expected`, or any item of it if that is a list.

    JSON text equals the dict or list that it spells.

    Attributes:
        ignore_case: Whether capitals count as small letters.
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

    fault = "The answer is not the expected one."

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("spaces", self.spaces, ("trim", "collapse", "remove", "keep"))
        self.extract = checked_extract(self.extract)

    def __call__(self, output: Any, expected: Any) -> bool | Metric:
        answer = extracted(self.extract, as_text(output))
        if answer is None:
            return Metric(False, reason="`extract` found no answer in the output.")
        if isinstance(whole := listed(expected) or expected, dict | list | tuple):
            with suppress(ValueError):
                if same_json(parse_json(answer), plain(whole)):
                    return True
        # A list that is compared with a list is one answer, not a choice of answers.
        options = [as_text(expected)] if isinstance(output, list | tuple) else references(expected)
        if isinstance(output, bool) and expected == str(output):  # As pandas writes it to CSV.
            return True
        if self.extract_expected:
            found = (extracted(self.extract, option) for option in options)
            options = [option for option in found if option is not None]
            if not options:
                raise ValueError("`extract` found no answer in `expected`.")
        return self._normal(answer) in map(self._normal, options)

    def sql(self) -> str | None:
        if self.extract is not None or self.ignore:
            return None
        sides = ("output", "expected")
        cases = f"when not ({sql_is_text(*sides)}) then null when output = expected then true"
        cases += f" when {_SQL_MAY_BE_LIST} then null"
        if self.spaces == "trim" and not self.ignore_case:
            # Most texts begin and end with a visible ASCII character, and need no trimming.
            bare = (rf"{s} >= '!' and {s} < '~' and regexp_matches({s}, '[!-~]$')" for s in sides)
            cases += f" when {' and '.join(bare)} then false"
        equal = " = ".join(map(self._sql_normal, sides))
        return f"case {cases} when {sql_is_plain(*sides)} then {equal} end"

    def _sql_normal(self, text: str) -> str:
        if self.spaces in ("collapse", "remove"):
            gap = " " if self.spaces == "collapse" else ""
            text = rf"regexp_replace({text}, '\s+', '{gap}', 'g')"
        if self.spaces != "keep":
            text = rf"regexp_replace({text}, '^\s+|\s+$', '', 'g')"
        return f"lower({text})" if self.ignore_case else text

    def _normal(self, text: str) -> str:
        for character in self.ignore:
            text = text.replace(character, "")
        if self.spaces == "trim":
            text = text.strip()
        elif self.spaces != "keep":
            text = (" " if self.spaces == "collapse" else "").join(text.split())
        return text.casefold() if self.ignore_case else text


@dataclass(eq=False)
class Contains(Check):
    """Whether the output contains a text.

    Attributes:
        text: A text or several; by default the row's `expected`.
        require: Of several texts, whether "all" must be there or "any". By default all of
            `text`, but any of `expected`, where a list is a choice of answers.
        ignore_case: Whether capitals count as small letters.
    """

    text: str | Sequence[str] | None = None
    _: KW_ONLY
    require: Literal["all", "any"] | None = None
    ignore_case: bool = False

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
        answer = as_text(output)
        if (items := listed(expected)) is not None:
            expected = items
        elif isinstance(expected, bool) and str(expected) in answer:
            expected = str(expected)
        wanted = [text for text in as_texts(expected if self.text is None else self.text) if text]
        if not wanted:
            return Metric(None, reason="`expected` is empty, so any output would contain it.")
        if self.ignore_case:
            answer, wanted = answer.casefold(), [text.casefold() for text in wanted]
        return (all if self._requires_all() else any)(text in answer for text in wanted)

    def sql(self) -> str | None:
        wanted = [f"if({_SQL_MAY_BE_LIST}, null, nullif(expected, ''))"]
        if self.text is not None:
            wanted = [literal(text) for text in as_texts(self.text)]
        sure = sql_is_text(*self.inputs())
        fold = "lower" if self.ignore_case else ""
        if self.ignore_case:
            sure += f" and {sql_is_plain('output', *wanted)}"
        tests = (f"contains({fold}(output), {fold}({text}))" for text in wanted)
        return (
            f"case when {sure} then {(' and ' if self._requires_all() else ' or ').join(tests)} end"
        )

    def _requires_all(self) -> bool:
        return self.require == "all" if self.require else self.text is not None


@dataclass(eq=False)
class Regex(Check):
    """Whether a regular expression, in Python's syntax, is found in the output.

    Attributes:
        pattern: The expression.
        full: Whether it must match the whole output.
        ignore_case: Whether capitals count as small letters.
    """

    pattern: str | re.Pattern[str]
    _: KW_ONLY
    full: bool = False
    ignore_case: bool = False

    fault = "The output does not match the pattern."

    def __post_init__(self) -> None:
        super().__post_init__()
        self._compiled = compiled(self.pattern, re.IGNORECASE if self.ignore_case else 0)

    def __call__(self, output: Any) -> bool:
        match = self._compiled.fullmatch if self.full else self._compiled.search
        return match(as_text(output)) is not None

    def sql(self) -> str | None:
        pattern, flags = self._compiled.pattern, self._compiled.flags & ~re.UNICODE
        repeats = pattern.count("{") > 1 and ")" in pattern  # RE2 limits their product.
        if flags & ~re.IGNORECASE or repeats or not pattern.isascii():
            return None
        if not _PORTABLE.fullmatch(pattern):
            return None
        sure = sql_is_text("output")
        if flags or re.search(r"\\[dDwWsSb]", pattern):
            sure += f" and {sql_is_plain('output')}"
        if "$" in pattern:  # Python's also matches before a last line break.
            sure += " and not ends_with(output, chr(10))"
        match = "regexp_full_match" if self.full else "regexp_matches"
        options = "i" if flags else "c"
        return f"case when {sure} then {match}(output, {literal(pattern)}, '{options}') end"


@dataclass(eq=False)
class NumericMatch(Check):
    """Whether the last number in the output is the last one in `expected`, or near it.

    It reads 1,234.5, -$3, 2e-3, 3/4, 10^3, 2.5 million and their LaTeX, and compares them exactly,
    not as floats.

    Attributes:
        tolerance: The largest difference allowed.
        relative: The same, as a share of the expected number. The wider of the two counts.
        extract: Narrows the output first, as for `ExactMatch`.
    """

    tolerance: float = 0
    _: KW_ONLY
    relative: float = 0
    extract: Extract | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(is_number(limit) and limit >= 0 for limit in (self.tolerance, self.relative)):
            raise InputError("NumericMatch's tolerance and relative are numbers of 0 or more.")
        self.extract = checked_extract(self.extract)

    def __call__(self, output: Any, expected: Any) -> bool | Metric:
        options = expected if isinstance(expected, list | tuple) else listed(expected, of=object)
        options = options or [expected]
        wanted = [number for number in map(last_number, options) if number is not None]
        if not wanted:
            raise ValueError(f"`expected` holds no number: {as_text(expected)[:80]!r}.")
        found = last_number(extracted(self.extract, as_text(output)) if self.extract else output)
        if found is None:
            return Metric(False, reason="The output holds no number, or ends in a formula.")
        tolerance, relative = Fraction(str(self.tolerance)), Fraction(str(self.relative))
        if any(abs(found - number) <= max(tolerance, relative * abs(number)) for number in wanted):
            return True
        shown = Decimal(found.numerator) / found.denominator  # A float could overflow.
        return Metric(False, reason=f"The answer is {shown:.17g}.")


@dataclass(kw_only=True, eq=False)
class EditSimilarity(Score):
    """1 less the Levenshtein distance to `expected`, as a share of the longer text.

    Attributes:
        ignore_case: Whether capitals count as small letters.
    """

    ignore_case: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        preload("rapidfuzz.distance")

    def __call__(self, output: Any, expected: Any) -> float | Metric:
        from rapidfuzz.distance import Levenshtein

        answer, wanted = as_text(output), references(expected)
        if not wanted:
            return Metric(None, reason="`expected` is empty.")
        fold = str.casefold if self.ignore_case else None
        return max(
            Levenshtein.normalized_similarity(answer, reference, processor=fold)
            for reference in wanted
        )
