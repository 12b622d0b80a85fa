"""A check gives the same answer whether DuckDB runs it on a batch, or Python on one row."""

import json
import re

import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.models.caller import Caller
from evalkit.runs.scoring.batches import score_batch, select_sql
from evalkit.runs.scoring.scorer import Scorer
from evalkit.store import schema
from evalkit.store.encoding import encode
from evalkit.store.engine import connect

# Characters on which case folding, trimming, \w, \s, $ and length are known to differ.
TRICKY = "aAbkK1_ -.,'%\\\n\r\t\v\f\x00\x1c\x85\xa0\u2003\u2028\u2019\u212aßİıſΣςé\u0301٣中😀"
texts = st.text(st.sampled_from(TRICKY), max_size=5) | st.text("aAb \n", max_size=4)
values = texts | st.sampled_from([None, 1, 1.0, "1", True, ["a", "b"], [], {"b": 1, "a": 2}])


@pytest.fixture(scope="module")
def store(shared_ws):
    return shared_ws._store


def as_batch(scorer, rows):
    arrow = pa.Table.from_pylist(
        [encode("results", row) for row in rows], schema.arrow_schema("results")
    )
    with connect() as db:
        db.register("rows", arrow)
        return db.sql(select_sql(scorer)).to_arrow_table().combine_chunks().to_batches()[0]


def assert_agree(store, evaluators, rows):
    rows = [{"id": str(number), **row} for number, row in enumerate(rows)]
    scorer, tables = Scorer(store, evaluators), []
    score_batch(
        scorer, as_batch(scorer, rows), Caller(store), lambda table, _: tables.append(table), None
    )

    def by_key(metrics):
        return {(m["row_id"], m["metric"]): m | {"kind": m["value"] and m["kind"]} for m in metrics}

    in_batch = by_key(pa.concat_tables(tables).to_pylist())
    assert in_batch == by_key(metric for row in rows for metric in scorer.score(row))
    assert len(in_batch) == len(rows) * len(evaluators)
    assert not any(metric["error"] for metric in in_batch.values())


@settings(max_examples=8)
@given(st.lists(st.tuples(values, values, texts), min_size=12, max_size=12))
def test_comparisons_with_expected(store, triples):
    rows = [{"output": a, "expected": b} for a, b, _ in triples]
    rows += [{"output": "a", "expected": cell} for cell in ('["a", "b"]', "['a']", "[a]", "[]")]
    for _, _, text in triples:  # Near misses, which random pairs rarely are.
        near = [text.upper(), text.casefold(), text.strip(), f"{text}\v", " ".join(text.split())]
        rows += [{"output": text, "expected": other} for other in [*near, text[1:], f" {text}"]]
    evaluators = [
        ek.ExactMatch(name=f"{spaces}_{fold}", spaces=spaces, ignore_case=fold)
        for spaces in ("trim", "collapse", "remove", "keep")
        for fold in (False, True)
    ]
    evaluators += [ek.Contains(), ek.Contains(name="folded", ignore_case=True)]
    assert_agree(store, evaluators, rows)


@settings(max_examples=10)
@given(
    st.lists(values, min_size=30, max_size=30), st.lists(texts.filter(bool), min_size=1, max_size=2)
)
def test_contains_and_length(store, outputs, wanted):
    evaluators = [
        ek.Contains(wanted),
        ek.Contains(wanted, name="any", require="any", ignore_case=True),
        ek.MaxLength(2),
        ek.MaxLength(1, name="words", unit="words"),
    ]
    assert_agree(store, evaluators, [{"output": output} for output in [*outputs, *wanted]])


PIECES = r"a A k 1 . ^ $ | ( ) (?: (?i) (?=a) \d \w \W \s \S \b \B \A \Z \n \. \- \_ \1 * + ? {2}"
PIECES += r" {,2} {1,} { } ] [a-k] [^a] []a] [^]a] [\w-] [\b] [[:alpha:]] [^\W] ß ' \\"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES.split()), max_size=4).map("".join), st.booleans())
def test_regex(store, pattern, fold):
    try:
        re.compile(pattern)
    except re.error:
        assume(False)
    outputs = ["", "aa", "a\n", "A1", "a.a", "k k", "a’a", "\na", "a{,2}", "]", "11", *TRICKY]
    evaluators = [ek.Regex(pattern, ignore_case=fold), ek.Regex(pattern, name="whole", full=True)]
    assert_agree(store, evaluators, [{"output": output} for output in outputs])


JSON_PIECES = [*'[]{},:"\\ \n\f\x00\ufeff-+.e0', "1", '"a"', "true", "TRUE", "null", "NaN", "nan"]
JSON_PIECES += [
    "Infinity",
    "1e999",
    r'"\ud800"',
    r'"\u0000"',
    r'"\x"',
    "//",
    "'a'",
    '{"a":1}',
    "[1]",
]


@settings(max_examples=10)
@given(st.lists(st.lists(st.sampled_from(JSON_PIECES), max_size=4).map("".join), min_size=30))
def test_valid_json(store, pieces):
    outputs = [*JSON_PIECES, *pieces, *(f"[{piece}]" for piece in pieces), {"a": 1}, None]
    outputs += ["9" * 400, json.dumps([[[[1]]]])]
    assert_agree(store, [ek.ValidJson()], [{"output": output} for output in outputs])


@settings(max_examples=10)
@given(st.floats(0, 1e9), st.lists(st.none() | st.floats(0, 1e9), max_size=5))
def test_limits_and_users_sql(store, limit, amounts):
    rows = [
        {
            "cost": amount,
            "duration_ms": amount,
            "metadata": {"n": 2},
            "tags": ["x"],
            "output": {"a": 1},
        }
        for amount in [*amounts, limit, 0.1]
    ]
    evaluators = [
        ek.MaxCost(limit),
        ek.MaxDuration(0.1),
        ek.Sql("doubled", "cost * metadata.n::int"),
        ek.Sql("tagged", "'x' in tags and output->>'a' = '1' and created_at < now()"),
    ]
    assert_agree(store, evaluators, rows)


@pytest.mark.parametrize(
    "check",
    [
        ek.ExactMatch(),
        ek.ExactMatch(ignore_case=True, spaces="collapse"),
        ek.Contains("refund", ignore_case=True),
        ek.Regex(r"\b\d{1,3} (days|weeks)\.?$"),
        ek.ValidJson(),
        ek.MaxLength(50, unit="words"),
    ],
)
def test_ordinary_text_is_decided_in_sql(store, check):
    row = {"id": "a", "output": "It’s refunded — in 30 days.", "expected": " 30 days"}
    assert as_batch(Scorer(store, [check]), [row])["output"].to_pylist() == [None]
