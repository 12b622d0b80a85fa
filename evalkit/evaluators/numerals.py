"""Reading a number as people and models write it, in prose or in LaTeX."""

import re
from fractions import Fraction
from typing import Any

from evalkit.evaluators.text import as_text

_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SUPERSCRIPTS = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_PLAIN_SIGNS = str.maketrans(f"{_SUPERSCRIPTS}\u2212\u2013\u00d7", "-0123456789--x")
# Other spellings, each with the one that `_NUMBER` reads. They apply in this order.
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"\{,\}|,\\!", ","),
        (r"\\[, ]|[\xa0\u2009\u202f]", " "),
        (r"\\\$", "$"),
        (r"\\times|\\cdot", "x"),
        (r"\\text\{([^{}]*)\}", r"\1"),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{([1-9]\d*)\}|([1-9]))", r"\1\2/\3\4"),
        (r"\^(?:\{(-?\d+)\}|\((-?\d+)\))", r"^\1\2"),
        (r"(?<=[A-Za-z])\^-?\d+", ""),  # The power of a unit, as in 5 m^2.
    ]
]
_NUMBER = re.compile(
    rf"""(?P<sign>(?<![0-9A-Za-z)])-[$€£]?)?
         (?: (?:(?P<whole>\d+)[ ])? (?P<fraction>\d+/[1-9]\d*(?![.\d]\d))
           | (?P<digits> (?:\d{{1,3}}(?:(?:,\d{{3}})+|(?:[ ]\d{{3}})+)(?![\d/])|\d+)
                         (?:\.\d+)? (?:[eE][-+]?\d{{1,3}}(?!\d))?
                       | (?<![\w.])\.\d+ )
             (?: \^(?P<power>-?\d{{1,3}})(?!\.?\d)
               | [ ]?[x*][ ]?10\^(?P<tens>-?\d{{1,3}})(?!\d) )? )
         (?P<words>(?:[ ]+(?i:{"|".join(_POWERS_OF_TEN)})\b)*)""",
    re.VERBOSE,
)
# What stands before a number that is only a part of a formula: a root, a divisor or a power.
_FORMULA = re.compile(r"(?:(?:sqrt|√|\^)[{(]?|\}\{|(?:\\pi|π)/)\Z")


def last_number(value: Any) -> Fraction | None:
    """The last number in a value, exactly. None if there is none, or it is part of a formula."""
    # Fifteen digits drop the noise of float arithmetic, as in 0.1 + 0.2.
    text = f"{value:.15g}" if isinstance(value, float) else as_text(value)
    text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^\g<0>", text).translate(_PLAIN_SIGNS)
    for spelling, plain in _SPELLINGS:
        text = spelling.sub(plain, text)
    matches = list(_NUMBER.finditer(text))
    if not matches or _FORMULA.search(text, 0, matches[-1].start()):
        return None
    last = matches[-1]
    number = Fraction(re.sub("[, ]", "", last["fraction"] or last["digits"]))
    if number and last["power"]:
        number **= int(last["power"])
    tens = int(last["tens"] or 0) + sum(_POWERS_OF_TEN[w] for w in last["words"].lower().split())
    number = (int(last["whole"] or 0) + number) * Fraction(10) ** tens
    return -number if last["sign"] else number
