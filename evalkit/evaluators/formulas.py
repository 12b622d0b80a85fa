"""Whether two formulas are equal, by math-verify.

SymPy can take forever over an answer such as `9^{9^{9^9}}`. math-verify limits that with a signal,
which works only on the main thread of Unix, so it runs in a process of its own here.
"""

import atexit
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from decimal import Context
from typing import Any

from evalkit.core.errors import EvalkitError, InputError
from evalkit.core.metric import Metric
from evalkit.evaluators.numerals import SUPERSCRIPTS, marked_answer, read_number
from evalkit.evaluators.protocol import Check, is_number
from evalkit.evaluators.text import (
    Extract,
    as_text,
    as_texts,
    checked_extract,
    extracted,
    listed,
    normalized,
)

# Reads a line of JSON for each question, and prints the verdict. The watchdog of `faulthandler`
# ends the process even while Python is stuck in one long calculation.
_PROGRAM = r"""
import dataclasses, faulthandler, json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = json.loads(input())
from math_verify import LatexExtractionConfig, parse, verify

# Its own removal of units would make 4 of 4t.
rules = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
latex = LatexExtractionConfig(boxed_match_priority=0, normalization_config=rules)

def read(formula):
    boxed = "\\boxed{" + formula + "}"
    return parse(boxed, [latex], extraction_mode="first_match", parsing_timeout=None)

verify(read("x + 1"), read("1 + x"), timeout_seconds=None)
print("ready", flush=True)
for line in sys.stdin:
    answer, options, decimals, seconds = json.loads(line)
    faulthandler.dump_traceback_later(seconds, exit=True)
    equal = any(verify(read(o), read(answer), decimals, timeout_seconds=None) for o in options)
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(bool(equal)), flush=True)
"""
_DELIMITER = re.compile(r"(?<!\\)(?:\$+|\\[()\[\]])|\*\*(?![\d(])|(?<![\w)])\*\*")
# A word of prose, or else text inside a formula. "and" and "or" join the parts of one answer.
_WORD = re.compile(
    r"(\\[a-z]+\{[^{}]*\})|(?<![\\{}=+-])\n(?!\s*[\\=+-])|(?<![\\\w])(?:"
    r"(?!(?:and|sqrt|a?sinh?|a?cosh?|a?tanh?|cot|sec|csc|log|exp|abs|inf|mod)\b)[^\W\d_]{3,}"
    r"|(?i:is|be|so|to|of|at|as|in|it|we|by|if|on|up))\b[:,]?"
)
_UNIT = re.compile(r"(?<=[\d}])(?:\\?[ ,])*\\(?:text|mbox|mathrm)\{[^{}\d]*\}(?:\^\{?\d\}?)?$")
# Commands, words, the letter of a choice and the name in "x = 5" match too, but give no `letter`.
_VARIABLE = re.compile(
    r"\\(?:text|math|mbox|begin|end)\w*\{[^{}]*\}|\\[A-Za-z]+|^[A-Za-z]+ *(?:=|$)"
    r"|(?P<letter>[A-Za-z])(?:_(?P<subscript>\{[^{}]*\}|\w))?"
)
_TIME = re.compile(r"[0-2]?\d:[0-5]\d")
_TYPESETTING = re.compile(r"\\(?:text(?:bf|rm)?|mbox)\{([^{}]*)\}|\\[ ,;!]")


@dataclass(kw_only=True, eq=False)
class MathMatch(Check):
    r"""Whether the answer is mathematically equal to `expected`, or to any item of it.

    It reads numbers, formulas, equations, tuples, sets, intervals and matrices, in LaTeX or plain
    text: the marked answer, as for `NumericMatch`, or else the last formula. It needs the extra
    `math`.

    >>> MathMatch()(r"So it is \boxed{\frac{\sqrt{2}}{2}}.", r"1/\sqrt{2}")
    True

    Attributes:
        extract: Narrows the output first, as for `ExactMatch`.
        timeout: The seconds that one row may take. A row that takes longer gets an error.
    """

    extract: Extract | None = None
    timeout: float = 10

    blocks = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if importlib.util.find_spec("math_verify") is None:
            raise InputError(
                "MathMatch needs math-verify, which is in evalkit's extra `math`. Install it with: "
                'pip install "math-verify[antlr4_13_2]"'
            )
        if not (is_number(self.timeout) and self.timeout > 0):
            raise InputError(f"MathMatch's timeout is in seconds, not {self.timeout!r}.")
        self.extract = checked_extract(self.extract)

    def __call__(self, output: Any, expected: Any) -> bool | Metric:
        texts = as_texts(listed(expected) or expected)
        options = list(map(_formula, texts))
        if not any(options):
            return Metric(None, reason="`expected` is empty.")
        answer = _formula(said := extracted(self.extract, as_text(output)) or "")
        if not answer:
            return Metric(False, reason="The output holds no answer.")
        if (found := read_number(said)) and all(
            number and found.has_other_unit(number) for number in map(read_number, texts)
        ):
            return Metric(False, reason=f"The answer is in {found.unit}.")
        if _as_read(answer) in map(_as_read, options):
            return True
        if all(map(_TIME.fullmatch, [answer, *options])):  # As ratios, 10:30 would be 5:15.
            return Metric(False, reason=f"The answer is {answer}.")
        # math-verify rounds to six decimals, at which all small numbers are equal.
        zeros = re.findall(r"\.(0+)", " ".join([answer, *options]))
        decimals = 6 + max(map(len, zeros), default=0)
        asked, *allowed = _with_capitals_apart([answer, *options])
        if _verifier(os.getpid()).ask(asked, allowed, decimals, self.timeout):
            return True
        return Metric(False, reason=f"The answer is {answer[:200]}.")


def _formula(solution: str) -> str:
    """The answer as bare LaTeX. Of prose, math-verify would take a piece, such as one digit."""
    answer = marked_answer(normalized(solution, ignore_width=True))
    text = _DELIMITER.sub(" ", answer.text)
    if answer.mark != "box":
        parts = _WORD.sub(lambda word: word[1] or "\0", text).split("\0")
        formulas = [part for part in parts if re.search(r"[\d\\=+^π]", part)]
        if formulas:
            text = formulas[0 if answer.mark == "phrase" else -1]
        else:  # A word, or the letter of a choice.
            text = re.sub(r"(?is).*\banswer(?: is)?:?|[()]", "", text)
        text = re.sub(r"^(?:[\s,:;]|\.(?!\d))*(?:(?:and|or)\b)?", "", text).rstrip(".,:;! \n")
    text = text.strip()
    is_numeral = not re.search(r"[A-Za-z,]", re.sub(r"\\text\{.*\}|\de-?\d|,\d{3}", "", text))
    if is_numeral and read_number(text) and (number := read_number(solution)):
        # In one spelling, and with what follows it in words, as in "2.5 million".
        exact = Context(prec=60).divide(number.value.numerator, number.value.denominator)
        digits = f"{exact:f}" if exact == number.value else str(number.value)
        return digits + r"\%" * (number.unit == "%")
    text = re.sub(r"(?<![\\A-Za-z])(pi|sqrt|sin|cos|tan|log|ln|exp)\b", r"\\\1", text)
    text = re.sub(r"(?:√|\\sqrt)(?:\(([^()]*)\)|(?<=√)(\d+|\w))", r"\\sqrt{\1\2}", text)
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(?:\*\*|\^)(?:(\d+)|\(([^()]*)\))", r"^{\1\2}", text)
    return text if ":" in text else _UNIT.sub("", text)


def _with_capitals_apart(formulas: list[str]) -> list[str]:
    """Formulas in which `R` has a subscript if `r` occurs too. math-verify reads both as `r`."""
    letters = {found["letter"] for formula in formulas for found in _VARIABLE.finditer(formula)}

    def marked(found: re.Match[str]) -> str:
        letter = found["letter"]
        if letter and letter.isupper() and letter.lower() in letters:
            return f"{letter}_{{000{(found['subscript'] or '').strip('{}')}}}"
        return found[0]

    return [_VARIABLE.sub(marked, formula) for formula in formulas]


def _as_read(formula: str) -> list[str]:
    """A formula's symbols without their typesetting, for answers that are more words than maths."""
    return re.findall(r"\d+|\S", _TYPESETTING.sub(r"\1", formula))


class _Verifier:
    """The process that runs math-verify. It is started when needed, and again after a timeout."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, answer: str, options: list[str], decimals: int, seconds: float) -> bool:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                verdict = self._exchange([answer, options, decimals, seconds])
                if verdict not in ("true", "false"):
                    raise TimeoutError(f"Comparing {answer[:80]!r} took over {seconds:g} s.")
            except BaseException:  # After an interrupt, its next line would answer this question.
                self._stop()
                raise
        return verdict == "true"

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
        if self._exchange(list(map(str, sys.path))) != "ready":
            raise EvalkitError("math-verify did not start. `import math_verify` will show why.")

    def _exchange(self, message: Any) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        print(json.dumps(message), file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()


@functools.cache
def _verifier(pid: int) -> _Verifier:
    return _Verifier()  # One for each process, since a fork must not share the pipes.
