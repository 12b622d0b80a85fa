"""`NumericMatch` and `MathMatch`, on the ways in which answers are written and on public data."""

import gzip
import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek

needs_math = pytest.mark.skipif(
    not importlib.util.find_spec("math_verify"), reason="the extra `math` is not installed"
)


def passes(check, output, expected):
    return check(output, expected) is True


@pytest.mark.parametrize(
    ("text", "number", "piece"),
    [
        # Marked answers.
        (r"So \boxed{18} pears over 7 days.", 18, 7),
        (r"\boxed{5}? No, it is \boxed{x = 6}, not 7.", 6, 5),
        (r"\boxed{\text{18 pears}} \boxed{\phantom{2}}", 18, 2),
        ("#### 18\n\nQuestion: 3 + 4?\n#### 7", 18, 7),
        ("#### 1. Add them\n3 + 4 = 7", 7, 1),
        ("The answer is 18.\n\nQ: And 3 + 4?\nA: The answer is 7.", 18, 7),
        ("The answer is 18, as 3 + 4 = 7 are left.", 18, 7),
        ("The answer is 3 + 15 = 18. It took 2 steps.", 18, 3),
        ("The answer is 18 (6 + 12).", 18, 12),
        ("The answer is 18 pears over 7 days", 18, 7),
        ("**Final answer:** $18\nConfidence: 90%", 18, 90),
        ("**Answer: 18**\nI checked 2 times.", 18, 2),
        ("## Final Answer\n\n18\n\nSee step 2.", 18, 2),
        ("<answer>18</answer> in 2 steps", 18, 2),
        ('{"answer": 18, "confidence": 0.9}', 18, 0.9),
        ("答案是18。共2步", 18, 2),
        ("The answer is about 3.14 (to 2 places).", 3.14, 2),
        ("Answer: 3 pears plus 4 pears makes 7 pears.", 7, 3),
        # The last number.
        ("Answer: She has 3.\nShe buys 4, so she has 7.", 7, 3),
        ("Answer: 16 - 7 = 9\n9 * 2 = 18", 18, 9),
        ("Answer:\n1. Add 3 and 4.\n2. That is 7.", 7, 1),
        ("2 boxes cost $1,234.50.", 1234.5, 2),
        ("In 2020, 15 people came.", 15, 2020),
        ("in 2020 100", 100, 2020100),
        ("It rose from 30 to 50.", 50, 30),
        ("So a + b = 12.", 12, 0),
        ("5!=120", 120, 5),
        ("3 x 4 = <<3*4=12>>12", 12, 4),
        ("She has **18** pears!", 18, -18),
        ("Totals:\n- 18 pears", 18, -18),
        ("Step 2: 18", 18, 2),
        ("She earns $18/hour", 18, 0),
        ("a 5-year plan", 5, -5),
        ("42 [1]", 42, 1),
        ("The answer is 42.[1][2]", 42, 2),
        ("18 g of CO2", 18, 2),
        ("18 cases of COVID-19", 18, 9),
        ("100 cm2", 100, 2),
        ("5 m^2", 5, 2),
        ("5m²", 5, 25),
        ("the 3rd", 3, 0),
        (r"$48^\circ$", 48, 0),
        # Signs and currencies.
        ("It fell to \u22123°C", -3, 3),
        ("\u20135", -5, 5),
        ("a loss of -$3", -3, 3),
        ("$-3", -3, 3),
        ("-₹ 3", -3, 3),
        ("-USD 3", -3, 3),
        ("($1,200)", -1200, 1200),
        ("It is negative 3.", -3, 3),
        (r"\boxed{- 3}", -3, 3),
        # Groups and decimals.
        ("7,5", 7.5, 5),
        ("0,250", 0.25, 250),
        ("1.234,56 €", 1234.56, 56),
        ("1.234.567", 1234567, 567),
        ("1,00,000", 100000, 0),
        ("1'000.5", 1000.5, 0.5),
        ("1 000,5", 1000.5, 5),
        ("$1{,}000", 1000, 0),
        (r"12\,500", 12500, 500),
        (r"3,\!250", 3250, 250),
        ("about .5", 0.5, 5),
        # Fractions, powers and suffixes.
        ("1/2", 0.5, 2),
        (r"$-\dfrac{3}{4}$", -0.75, 4),
        (r"\tfrac12", 0.5, 12),
        (r"1\frac{1}{2}", 1.5, 5.5),
        ("1½", 1.5, 1),
        ("2 and a half", 2.5, 2),
        ("2e-3", 0.002, -3),
        ("2²", 4, 22),
        ("10^3", 1000, 3),
        (r"2.5 \times 10^{-3}", 0.0025, -3),
        ("5k", 5000, 5),
        ("5 grand a month", 5000, 5),
        ("5 grand prizes", 5, 5000),
        ("She can buy no more than 5.", 5, 4),
        ("$2.5M", 2500000, 2.5),
        ("£3m", 3000000, 3),
        ("3m", 3, 3000000),
        ("1.2bn", 1200000000, 1.2),
        ("$2.5 million", 2500000, 2.5),
        ("2 lakhs", 200000, 2),
        (r"\boxed{5 \text{ million}}", 5000000, 5),
        ("5 Mrd.", 5000000000, 5),
        ("5 тыс.", 5000, 5),
        ("5 milhões", 5000000, 5),
        ("5兆", 5000000000000, 5),
        # Scripts.
        ("负5", -5, 5),
        ("4分之3", 0.75, 3),
        ("百分之5", 0.05, 500),
        ("１２．５", 12.5, 5),
        ("١٢٫٥", 12.5, 5),
        ("१२", 12, 2),
        ("共有3.5万人", 35000, 3.5),
    ],
)
def test_a_number_is_read_whole(text, number, piece):
    check = ek.NumericMatch()
    assert passes(check, text, number) and passes(check, number, text)
    assert not passes(check, text, piece) and not passes(check, piece, text)


NOT_ONE_NUMBER = r"""
    (7, 2) | (7,2) | [7, 2] | (2, y) | (x, 2) | \{7, 2\} | 7, 2 | 7,7,2 | 7, 7 and 2 | 7 or 2
    x = 7 or x = 2 | x = 7, y = 2 | \boxed{7} and \boxed{2} | \boxed{7 \text{ by } 2}
    The answer is 2 or 7. | The answer is (2, 7). | 7:2 | 7 : 2 | 7:02 | 2:07 pm | 7-2 | 7–2
    7 to 2 | 7 out of 2 | 2007-07-02 | 7/7/2 | 7.7.2 | v7.2 | 7 hours 2 minutes | 7'2" | 7h2
    7 million 2 | 7 ft 2 in | 1 in 2
    7万2 | 2\pi | 2π | 2 pi | 2x | 2ab | 7+2i | 2i | x/2 | 2/x | x^2 | x² | 7x^2 | x - 2 | x-2
    2 - x | 2(x+y) | 7 + 2 | 7*2 | 7**2 | 7x2 | 7 x 2 | 7x + y = 2 | \sqrt{2} | \sqrt[7]{2} | √2
    sqrt(2) | \log 2 | ln(2) | \frac{\pi}{2} | \frac{2}{x} | \pm 2 | ±2 | 7 ± 2 | x < 2 | x \ge 2
    0.\overline{2} | 7_2 | 7^2.0 | 2 squared | \boxed{2!} | \boxed{2 n} | 2/0 | no idea
    1~2 | 1到2 | 1..2 | 1 through 2 | 7 +/- 2 | x != 2 | 7 R 2 | 7 remainder 2 | 2 hundredths
    The answer is not 2. | The answer is 2 or maybe 7. | 2 миллиона | More than 2
    It costs less than $2.
"""


@pytest.mark.parametrize(
    "text",
    [text.strip() for line in NOT_ONE_NUMBER.strip().splitlines() for text in line.split(" | ")],
)
def test_what_is_not_one_number_is_never_cut_down_to_one(text):
    assert ek.NumericMatch()(text, 2).reason == "The answer is not one number."
    with pytest.raises(ValueError, match="MathMatch"):
        ek.NumericMatch()("2", text)


@pytest.mark.parametrize(
    ("options", "output", "expected", "verdict"),
    [
        ({}, 0.1 + 0.2, 0.3, True),
        ({}, "9007199254740993", 9007199254740992, False),
        ({}, "9" * 5000, 9, False),
        ({}, "2", [1, 2], True),
        ({}, "2", '["1", "2"]', True),
        ({}, "25%", 25, True),
        ({}, "25%", 0.25, True),
        ({}, "25%", "0.25%", False),
        ({"tolerance": 1}, "80%", 1, False),
        ({}, "5 dollars", "$5", True),
        ({}, "€5", "$5", False),
        ({}, "5 g", "5 kg", False),
        ({}, "5 km/h", "5 km", False),
        ({}, "5 m/s", "5 metres", False),
        ({}, "60 miles per hour", "60 mph", True),
        ({}, "5 °C", "5 degrees Fahrenheit", False),
        ({}, "5°C", "5 degrees", True),
        ({}, "500 BC", "500 AD", False),
        ({}, "1234567890123456", 1234567890123456.0, True),
        ({}, 1234567890123457.0, 1234567890123456.0, False),
        ({"tolerance": 0.1}, "1.1", 1, True),
        ({"relative": 0.01}, "102", 100, False),
        ({"extract": r"(?=total (\S+))"}, "total \u22128 in 2 days", -8, True),
    ],
)
def test_comparing_numbers(options, output, expected, verdict):
    assert passes(ek.NumericMatch(**options), output, expected) is verdict


@given(
    st.decimals(-(10**12), 10**12, places=2),
    st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]),
    st.sampled_from(["{}", "It costs {} in all.", r"\boxed{{{}}} for 2", "#### {}", "{} € [3]"]),
)
def test_any_amount_in_any_locale(amount, marks, sentence):
    text = sentence.format(f"{amount:,}".translate(str.maketrans(",.", marks)))
    assert passes(ek.NumericMatch(), text, str(amount))
    assert not passes(ek.NumericMatch(), text, str(amount + Decimal("0.01")))


@given(st.lists(st.sampled_from([*"01 ,.-/^e$k{}\n²½万", r"\boxed{", "Answer:", "####"])))
def test_no_output_is_an_error(pieces):
    assert ek.NumericMatch()("".join(pieces), 7).value is False


@pytest.mark.slow
def test_numeric_match_reproduces_the_gsm8k_scores(shared):
    with gzip.open(next((shared / "gsm8k-solutions").glob("*.gz")), "rt") as lines:
        problems = [json.loads(line) for line in lines]
    check = ek.NumericMatch()
    for system in ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"):
        verdicts = [passes(check, p[system]["solution"], p["ground_truth"]) for p in problems]
        assert verdicts == [problem[system]["is_correct"] for problem in problems]


@pytest.fixture
def math_answers(shared):
    """Qwen2.5-Math's answers that are boxed, with the nine wrong labels put right."""
    lines = (shared / "math-answers" / "answers.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    for row in rows:
        row["label"] |= row["case"] == 3 or (row["case"], row["sample"]) == (72, 7)
    assert sum(row["label"] for row in rows) == 737
    return [row for row in rows if r"\boxed" in row["response_tail"]]


def test_numeric_match_is_right_on_every_math_answer_that_is_a_number(math_answers):
    refused = set()
    for row in math_answers:
        try:
            assert passes(ek.NumericMatch(), row["response_tail"], row["expected"]) == row["label"]
        except ValueError:
            refused.add(row["expected"])
    assert refused == {r"\text{4:30 p.m.}", "4a-2", "4t", r"7\pi", "A"}


@pytest.mark.slow
@needs_math
def test_math_match_agrees_with_the_labels(math_answers):
    check = ek.MathMatch()
    verdicts = [
        (passes(check, r["response_tail"], r["expected"]), r["label"]) for r in math_answers
    ]
    assert sum(ours == label for ours, label in verdicts) >= 0.98 * len(verdicts)
    assert (True, False) not in verdicts


@pytest.mark.slow
@needs_math
@pytest.mark.parametrize(
    ("output", "right", "wrong"),
    [
        (r"So \boxed{\frac{\sqrt{2}}{2}} after 3 steps.", r"1/\sqrt{2}", "3"),
        ("The point is (7, 2).", r"\left(7,2\right)", "(1, 2)"),
        ("The point is (7, 2).", "$(7, 2)$", "2"),
        ("It expands to $x^2 + 2x + 1$ in the end.", "(x+1)^2", "1"),
        ("The roots are $3$ and $-2$.", r"\{-2, 3\}", "-2"),
        (r"\boxed{3} or \boxed{-2}", "-2, 3", "-2"),
        ("The answer is 6π, for 2 turns.", r"6\pi", "6"),
        ("sqrt(8)", "2√2", "8"),
        ("2²", 4, "22"),
        ("x**10 + 1", "1 + x^{10}", "1"),
        ("R - r", "-r + R", "r - R"),
        (r"\pi R_1^2", r"R_{1}^2 \pi", r"\pi r_1^2"),
        ("X = 5", "x = 5", "x = 6"),
        ("The answer is (b).", "B", "A"),
        ("4t", r"t \cdot 4", "4"),
        ("It costs $2.5 million.", 2500000, "2.5"),
        (r"\boxed{2\sqrt{3} \text{ cm}^2}", r"\sqrt{12}", "2"),
        ("The answer is (B).", "B", "A"),
        ("x = \u22125", -5, "5"),
        ("She has 18 pears.", ["17", "18"], "17"),
        ("It is .5", r"\frac12", "5"),
        ("0.0000001", 1e-7, "0.0000002"),
        ("10:30", r"\text{10:30}", "5:15"),
        (r"\boxed{[1, 2)}", "[1,2)", "[1, 2]"),
    ],
)
def test_formulas(output, right, wrong):
    assert passes(ek.MathMatch(), output, right)
    assert not passes(ek.MathMatch(), output, wrong)


@pytest.mark.slow
@needs_math
def test_an_endless_calculation_is_an_error_on_any_thread(ws):
    cases = [{"input": text, "expected": "2x"} for text in ("9^{9^{9^{9}}} + x", "x + x")]
    build = ws.execution("e", [ek.MathMatch(timeout=1)])
    with ThreadPoolExecutor() as pool:
        results = pool.submit(build.run, cases, target=lambda input: input).result()
    assert results.summary()[["n", "mean", "errors"]].values.tolist() == [[1, 1, 1]]


def test_math_match_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ek.InputError, match="pip install"):
        ek.MathMatch()


@needs_math
def test_math_match_tells_units_apart():
    assert not passes(ek.MathMatch(), r"\boxed{5\text{ cm}}", r"5\text{ m}")
    assert passes(ek.MathMatch(), r"\boxed{5\text{ cm}}", "5")
