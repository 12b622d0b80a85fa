"""Finding the answer in a worked solution, and reading it as one whole number.

A number that is only a piece of something, such as a formula, a pair, a time or a range, is no
answer: reading it would pass `(7, 2)` for `(1, 2)`.
"""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from evalkit.evaluators.text import as_text, normalized


class Number(NamedTuple):
    """A number, exactly, with the currency or the unit that was written beside it."""

    value: Fraction
    unit: str | None = None

    def has_other_unit(self, other: "Number") -> bool:
        """Whether both name a unit, and not the same. Plain degrees may be of either scale."""
        units = {self.unit, other.unit}
        return None not in units and len(units) > 1 and units not in ({"°", "°c"}, {"°", "°f"})


def read_number(value: Any) -> Number | None:
    """The marked answer in a value, or else its last number. None if that is not one number."""
    # Fifteen digits drop the noise of float arithmetic, as in 0.1 + 0.2.
    is_noisy = isinstance(value, float) and not (value.is_integer() and abs(value) <= 2**53)
    text = f"{value:.15g}" if is_noisy else as_text(value)
    answer = marked_answer(normalized(text, ignore_width=True))
    text = _respelled(answer.text[:_LONGEST] if answer.mark == "phrase" else _ending(answer.text))
    found = list(_NUMBER.finditer(text))
    if not found:
        return None
    number = found[-1]
    if answer.mark == "phrase" and not re.search(r"[^\W\d_]{3}", text[: found[0].start()]):
        # "18, as 3 are left" begins with the answer, and "3 + 15 = 18" ends with it.
        clause = _CLAUSE_END.search(text, found[0].end())
        within = [each for each in found if not clause or each.start() < clause.start()]
        worked_out = (each for each in within if _RESULT.search(text, 0, each.start()))
        number = [found[0], *worked_out][-1]
    elif answer.mark == "box" and len(found) > 1 and not re.search("[=≈]", text):
        return None
    before, after = text[: number.start()], text[number.end() :]
    if _is_piece(before[-_CONTEXT:], number, after[:_CONTEXT]) or _is_equation(before, after):
        return None
    if answer.mark == "box" and _BOXED_FORMULA.match(after):
        return None
    return _evaluated(number, before, after)


# Finding the answer


class Answer(NamedTuple):
    """The part of a text that holds its answer, and how that was marked, if it was."""

    text: str
    mark: str | None = None


_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:\{|(?<= )([^\s${]+))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\]]|\band\b|\bor\b|\\text|[{}]|\\q?quad|\b\w ?=)*")
_TAGGED = re.compile(r"<(answer|final_answer)>((?:(?!<\1>).)*?)</\1>", re.IGNORECASE | re.DOTALL)
# GSM8K's mark. A Markdown heading, such as "#### 1. Add them up", is not one.
_HASHES = re.compile(r"(?m)(?<!#)####(?![ \t*]*\d+[.):] +\S)([^\w\n#]*\d.*)$")
_PHRASE = re.compile(
    r"""(?:\b(?P<final>final[ _])?answer\b[*"'}]*(?:\s+(?:is|would\ be)\b[*}]*:?|\s*(?P<colon>[:=]))
          | \b(?P<heading>final\ answer)[*]*$ | 答案[是为為:]+ )
        [\s*]* (?:(?:\\\[|\$\$)\s*)?
        (?:(?:about|approximately|around|roughly|exactly|equal\ to|therefore)\ )?
        (?P<answer>.*?) (?=[.!?](?<!\\!)\s+(?-i:[A-Z])|。|$)""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
# A model that is not stopped goes on to make up the next question, and answers that too.
_NEXT_QUESTION = re.compile(r"\n[ *#]*(?:Q|Question|Problem)(?: \d+)?\**:")


def marked_answer(text: str) -> Answer:
    r"""What a text gives as its answer: in `\boxed{}` or `<answer>`, after `####`, or in words."""
    text = re.sub(r"([ \t]){2,}|\n\s*\n", lambda gap: gap[1] or "\n\n", text)
    question = _NEXT_QUESTION.search(text)
    return (question and _marked(text[: question.start()])) or _marked(text) or Answer(text)


def _marked(text: str) -> Answer | None:
    if boxes := list(_boxes(text)):
        start, _, last = boxes.pop()
        contents = [last]
        # Boxes side by side are one answer with several parts.
        while boxes and _BETWEEN_BOXES.fullmatch(text, boxes[-1][1], start):
            start, _, content = boxes.pop()
            contents.insert(0, content)
        return Answer(", ".join(dict.fromkeys(contents)), "box")
    if tagged := _TAGGED.findall(text):
        return _marked(tagged[-1][1]) or Answer(tagged[-1][1], "tag")
    if hashes := _HASHES.search(text):
        return Answer(hashes[1], "phrase")
    phrases = [each for each in _PHRASE.finditer(text) if _gives_answer(each)]
    final = [each for each in phrases if each["final"] or each["heading"]]
    return Answer((final or phrases)[-1]["answer"], "phrase") if phrases else None


def _gives_answer(phrase: re.Match[str]) -> bool:
    """Whether an answer follows the phrase. "Answer:" may also head the working."""
    said = phrase["answer"]
    if not re.search(r"[\d\\]", said):
        return False
    if phrase["final"] or not phrase["colon"]:
        return True
    goes_on = "=" in said and "=" in phrase.string[phrase.end() :]
    is_step = said == "1" and "\n2. " in phrase.string
    return not (goes_on or is_step or re.match(r"\W*[^\W\d]+,? [^\W\d]", said))


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and content of each box that is closed and not left blank."""
    position = 0
    while box := _BOX.search(text, position):
        content, position, depth = box[1], box.end(), 1
        if content is None:
            for brace in re.compile(r"\\.|[{}]").finditer(text, position):
                depth += {"{": 1, "}": -1}.get(brace[0], 0)
                if not depth:
                    content, position = text[position : brace.start()], brace.end()
                    break
            else:
                return
        if content.strip() and r"\phantom" not in content:
            yield box.start(), position, content.strip()


# Spelling

_MULTIPLES = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7},
    **{"million": 10**6, "billion": 10**9, "trillion": 10**12, "milliard": 10**9},
    **{"millionen": 10**6, "millone": 10**6, "milliarden": 10**9},
    **{"quadrillion": 10**15, "mrd": 10**9, "milione": 10**6, "milioni": 10**6},
    **{"millón": 10**6, "milhão": 10**6, "milhõe": 10**6, "тыс": 10**3, "млн": 10**6},
    **{"млрд": 10**9, "兆": 10**12, "조": 10**12},
    **{"mn": 10**6, "mln": 10**6, "mio": 10**6, "bn": 10**9, "bln": 10**9, "tn": 10**12},
    **{"百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8},
    **{"천": 10**3, "만": 10**4, "억": 10**8},
    **{"k": 10**3, "m": 10**6, "mm": 10**6, "b": 10**9, "t": 10**12},
}
# Each line is one unit. Two numbers in different units are different answers.
_UNITS = {
    name: names.split()[0]
    for names in (
        *(
            "$ us$ usd dollar",
            "€ eur euro",
            "£ gbp",
            "¥ jpy cny yen yuan",
            "₹ inr rs rupee",
            "¢ cent",
        ),
        *("% percent pct", "‰", "° deg degree", "rad radian", "am a.m", "pm p.m"),
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre"),
        *("km kilometer kilometre", "inch inches", "ft foot feet", "yd yard", "mi mile"),
        *("mg milligram", "g gram", "kg kilogram", "oz ounce", "lb", "ml milliliter millilitre"),
        *("l liter litre", "gal gallon", "ms millisecond", "s sec second", "min minute"),
        *("h hr hour", "day", "wk week", "mo month", "yr year", "mph", "kph kmh", "mps"),
        *("°c ℃ celsius", "°f ℉ fahrenheit", "bc bce", "ad ce"),
        *("kb", "mb", "gb", "tb", "hz", "khz", "mhz", "ghz", "kw", "kwh", "kcal", "px"),
    )
    for name in names.split()
}
_CURRENCY = r"[$€£¥₹₩₽₺₪฿]|(?:USD|EUR|GBP|JPY|CNY|INR|CHF|Rs\.?|(?:US|[ACR])\$)"
_PER = "(?: ?/ ?| per | an? )"
SUPERSCRIPTS = str.maketrans("⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "+-0123456789")


def _uncited(citation: re.Match[str]) -> str:
    """Nothing for the [1] of "42 [1]". With no number before it, [1] is the number."""
    return "" if re.search(r"\d", citation.string[: citation.start()]) else citation[0]


# Other spellings, each with the one that `_NUMBER` reads. They apply in this order.
_SPELLINGS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"(?![0-9])\d", lambda digit: str(int(digit[0]))),
        ("[⁺⁻]?[⁰¹²³⁴-⁹]+", lambda power: "^" + power[0].translate(SUPERSCRIPTS)),
        ("[¼-¾⅐-⅞]", lambda fraction: " " + unicodedata.normalize("NFKC", fraction[0])),
        ("\u2044", "/"),
        ("\u066b", "."),
        ("\u066c", ","),
        ("\u066a", "%"),
        ("[\u2010-\u2013]", "-"),
        # GSM8K's calculator notes, HTML, arrows, and Markdown's emphasis.
        (r"<<[^<>]*>>|</?[a-z]+>", ""),
        (r"[-=]+>|\\(?:[Rr]ightarrow|implies)\b", "→"),
        (r"(?<![\w)*])(\*{1,3}|_{1,2}|`)(?=[^\s*_])([^*_`\n]+)\1|\*\*(?=\W*$)", r"\2"),
        # LaTeX that only sets the type.
        (r"(?<![\\\w])\$\$?((?:\\.|[^$\\\n])+)\$\$?(?![\d.]?\d)", r"\1"),
        (r"\\[()\[\]]|\$\$|\\(?:left|right|displaystyle)\b|\\!", ""),
        (r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\{([^{}]*)\}", r"\1"),
        (r"\{([,.])\}|\\([$%])", r"\1\2"),
        (r"(?<=\d)(?: ?[〜到至] ?|~(?!\d{3}\b)| ~ |\.{2,3}| (?:through|bis) )(?=\d)", " to "),
        (r"\\[,;: ]|\\q?quad|[~\xa0\u2009\u202f]", " "),
        (r" {2,}(?=[^\W\d])", " "),
        (r"\^\{?\\circ\}?|\\degree", "°"),
        (r"\\approx", "≈"),
        (r"\\times|\\cdot", "×"),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{([1-9]\d*)\}|([1-9]))", r"\1\2/\3\4"),
        (r"\^(?:\{([-+]?\d+)\}|\(([-+]?\d+)\))", r"^\1\2"),
        # Digits that belong to a unit, as in 5 cm2, or that cite a source, as in 42 [1].
        (r"(?:(?<=\d)|\b)([kcdm]?m|ft|in|yd|mi|s|units?)(?:\^-?\d|[23])\b", r"\1"),
        (r"(?<![\s=×*+/^-])(?: ?\[\^?\d+(?:[,-] ?\d+)*\])+", _uncited),
        (r"(?i)(?<![\d ] )\b(?:minus|negative) (?=\d)", "-"),
        (r"(?:[负負]|マイナス)(?=\d)", "-"),
        (r"百分之(\d[\d.]*)", r"\1%"),
        (r"(\d+)分[之の](\d+)", r"\2/\1"),
        (r"\+/?-", "±"),
        (r"(?<!\S)!=", "≠"),  # But 5!=120.
        (r"(?<=\d) and a half\b", " 1/2"),
        (r"(?i)\bper cent\b", "percent"),
        (r"(?<=\d) grand\b(?![ -](?!each)[a-z]{4})", " thousand"),  # But 5 grand prizes.
        # A speed is not a distance.
        (rf"(?<=\d) ?(?:km|kilomet(?:er|re)s?){_PER}h(?:r|our)?\b", " kph"),
        (rf"(?<=\d) ?mi(?:les?)?{_PER}h(?:r|our)?\b", " mph"),
        (rf"(?<=\d) ?m(?:et(?:er|re)s?)?{_PER}s(?:ec(?:ond)?)?\b", " mps"),
    ]
]
_MULTIPLE_WORDS = "|".join(name for name in _MULTIPLES if len(name) > 1 and name != "mm")
_NUMBER = re.compile(
    rf"""(?<![A-Za-z\d]) (?<![A-Z]{{2}}-)                        # Not within CO2 or GPT-4.
         (?:(?P<sign>[-+])(?<![\w)%].))?
         (?:(?P<currency>{_CURRENCY})[ ]?(?P<late_sign>-)?)?
         (?: (?:(?P<whole>\d+)[ ])? (?P<fraction>\d+/\d+)(?![.,]?\d)
           | (?P<digits> \d{{1,3}}(?:[ ]\d{{3}})+(?![\d/])(?:[.,]\d+)*
                       | \d+(?:[.,'’_]\d+)*
                       | (?<![\w.])\.\d+ )
             (?: \^(?P<power>[-+]?\d{{1,3}})(?!\.?\d)
               | (?:[eE]|[ ]?[x×*·][ ]?10\^)(?P<tens>[-+]?\d{{1,3}})(?!\.?\d) )? )
         (?P<multiples>
             (?: [ ]?(?i:{_MULTIPLE_WORDS})s?\b
               | [ ]?[百千万萬亿億兆천만억조](?![米克瓦卡])       # 千米 is a kilometre.
               | [kKMB]\b | [ ][kM]\b
               | (?(currency)[ ]?(?i:[kmbt]|mm)\b|(?!)) )* )     # £3m, but 3m is a length.
    """,
    re.VERBOSE,
)
# Digits in groups of three, or of two as in India, by the mark of their decimals. The point is
# tried first, so "1,234" is over a thousand and "1.234" is not.
_GROUPED = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}([{other} '’_])(?:(?:\d{{3}}\1)*|(?:\d\d\1)+)\d{{3}})"
        rf"(?:[{mark}]\d+)?"
    )
    for mark, other in (".,", ",.")
}
_LONGEST = 1000  # Characters. No number is as long, though a model stuck in a loop may be.


def _ending(text: str) -> str:
    """The lines that hold the last number and what leads up to it. Respelling all would be slow."""
    digit = re.search(r"\d", text[::-1])
    end = len(text) - digit.start() if digit else len(text)
    start = text.rfind("\n", 0, max(end - _CONTEXT, 0)) + 1
    return text[max(start, end - _LONGEST) : end + _LONGEST]


def _respelled(text: str) -> str:
    for spelling, plain in _SPELLINGS:
        text = spelling.sub(plain, text)
    return text.strip()


def _evaluated(number: re.Match[str], before: str, after: str) -> Number | None:
    if len(number[0]) >= _LONGEST:
        return None
    if number["fraction"]:
        above, below = map(int, number["fraction"].split("/"))
        value = int(number["whole"] or 0) + Fraction(above, below) if below else None
    else:
        value = _decimal(number["digits"])
    if value is None:
        return None
    if value and number["power"]:
        value **= int(number["power"])
    value *= Fraction(10) ** int(number["tens"] or 0)
    for word in re.findall(r"[a-zà-я]+|\S", number["multiples"].lower()):
        value *= _MULTIPLES[word.removesuffix("s")]
    # Alone, "- 5" is no item of a list, and "($5)" is a loss in an account.
    apart = re.search(r"(?:\A|[=≈] ?)- \Z", before) or (
        number["currency"] and (before, after) == ("(", ")")
    )
    is_negative = "-" in (number["sign"], number["late_sign"]) or apart
    unit = _unit_of(after) or (number["currency"] and _unit_of(number["currency"]))
    return Number(-value if is_negative else value, unit or number["currency"])


def _decimal(digits: str) -> Fraction | None:
    for mark, grouped in _GROUPED.items():
        if grouped.fullmatch(digits):
            return Fraction(re.sub(rf"[^\d{mark}]", "", digits).replace(",", "."))
    return None


_DEGREES = re.compile(r"(?:° ?|degrees? )(?:(c)(?:elsius)?|(f)(?:ahrenheit)?)\b")


def _unit_of(text: str) -> str | None:
    """The unit with which a text begins."""
    word = re.match(r" ?([ap]\.m|us\$|°[cf]\b|[a-z]+|\S)", _DEGREES.sub(r"°\1\2", text.lower()))
    return (_UNITS.get(word[1]) or _UNITS.get(word[1].removesuffix("s"))) if word else None


# Telling a whole number from a piece of something else

_CONTEXT = 80
_CLAUSE_END = re.compile(r"[,;] +[^\W\d]|[(]? *\b(?:because|since|as|which)\b|(?<= )\(")
_RESULT = re.compile(r"(?:[=≈]|\b(?:is|are|makes?|gives?|equals?|leaves)) ?\Z")
_JOINED_BEFORE = re.compile(
    r"""(?: (?:[+×÷·/^±∓√∛∜<≤≥≠_&]|\S[ ]?[*>]) [ ]*[({\[|]*[ ]*-?        # An operator,
          | (?:[\d)}%°π]|(?<![A-Za-z'’])[b-z](?<!\d[mghs])) [ ]?-[ ]?\(?
          | (?<![A-Za-z])a(?:-|[ ]-[ ]) | \d[ ]?x[ ]?
          | (?:\\[A-Za-z]+|\bsqrt|\broot[ ]of) [ ]*[({\[|]*[ ]*-?        # a function,
          | (?:\b(?:sin|cos|tan|log|ln|exp)[ ]?\(?|[\w)]\(|[}\]]\{|\|) -?
          | \d(?::|[ ]:[ ]|[.,;]) | \b[A-Za-z]\d+[.,]                    # a time or a version,
          | \d[A-Za-z'"°百千万萬亿億]+[ ]?(?<![a-z°][ ])                  # a larger unit,
          | \d[ ](?:hundred|thousand|[mb]illion|ft|feet|foot)[ ](?:and[ ])?
          | \d[%°]?,?[ ](?:or|and|out[ ]of|over|times|plus|minus)[ ]     # another number,
            (?:[a-z][ ]?=[ ]?)?
          | \A\d+[ ](?:in|of)[ ] | \d[ ](?:R|remainder)[ ]? | \d,?[ ]or[ ](?:maybe|perhaps)[ ]
          | (?:\A|\bis[ ])not[ ] | \bisn['’]t[ ]
          | (?<!\bno[ ])(?<!\bnot[ ])                                    # a bound that it is not,
            \b(?i:more|less|fewer|greater|larger|smaller|higher|lower)[ ]than[ ]
          | (?<![\d.,])(?<!from[ ])(?<!from[ ]\$)[\d.,]*\d[%°]?[ ]to[ ]  # a range,
          | \d[,;][ ]\S*\d[,;][ ] | \b[a-z][ ]?=[ ]?\S+,[ ]?[a-z][ ]?=[ ]?  # a list or a tuple.
          | [(\[{⟨][^()\[\]{}:A-Z]{0,30}(?:[\d\\]\w*|(?<![a-z])[a-z])[ ]?[,;][ ]? )\Z""",
    re.VERBOSE,
)
_JOINED_AFTER = re.compile(
    r"""[ ]?(?: [+×÷·^±√π∞<>≤≥] | \*[ ]?[\w(\\] | -[ ]?(?:[\d\\(]|[b-z]\b)  # An operator,
              | /[ ]?(?:[\d\\(π]|(?![ghlms])[a-z]\b)                        # but not that of $5/h,
              | \\[A-Za-z] | [ixyz](?![\w'’-])                              # a symbol,
              | (?:pi|sqrt|squared|cubed|factorial|halves|thirds?|fourths|fifths
                 |(?:ten|hundred|thousand|million)ths?|тысяч\w*|милли[оа][нр]\w*)\b )
      | [(\[{_] | :\d | [ ](?:and|or(?:[ ]maybe|[ ]perhaps)?|to|R|remainder)[ ]-?\d  # or more.
      | ,[ ]-?\d | ,[ ]?[a-z\\]\w*[ ]?[)\]] | \s*\\end\{\w?matrix""",
    re.VERBOSE,
)
_BOXED_FORMULA = re.compile(r"!| ?[a-z]\b(?<![ghlms])(?!\.m)")
_SUFFIX = re.compile(r"[A-Za-zα-ω]+\d*")
_HARMLESS_SUFFIX = re.compile(r"st|nd|rd|th|in|[ACFJNVW]")


def _is_piece(before: str, number: re.Match[str], after: str) -> bool:
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after):
        return True
    if before == "(" and after == ")" and re.fullmatch(r"\d+,\d\d?", number["digits"] or ""):
        return True  # A pair, rather than a decimal comma.
    if re.search(r"\d[,;] \Z", before) and not re.match(r" [^\W\d]", after):
        return True  # The end of a list, unlike "In 2020, 15 people came".
    unit, suffix = _unit_of(after), _SUFFIX.match(after)
    if suffix and not _HARMLESS_SUFFIX.fullmatch(suffix[0]) and not (unit and suffix[0].isalpha()):
        return True  # 2ab, unlike 2kg.
    earlier = re.search(r"\d( ?[a-z]+),? (?:and )?\Z", before)  # 2 hours and 30 minutes.
    return bool(unit and earlier and _unit_of(earlier[1]) not in (None, unit))


def _is_equation(before: str, after: str) -> bool:
    """Whether a text is just an equation such as "2x + y = 0", and not "x = 0" or "2 - 2 = 0"."""
    left, equals, _ = before.partition("=")
    if not equals or re.search(r"(?<![\\A-Za-z])[A-Za-z]{3}|\b(?i:so|is)\b", before + after):
        return False
    has_variable = re.search(r"(?<![\\A-Za-z])[a-wyz]\b|x\b(?! \d)", left)
    return bool(has_variable and re.search(r"[-+^]|\d[a-z]", left))
