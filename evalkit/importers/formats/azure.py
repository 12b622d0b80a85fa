"""What `evaluate()` of the package azure-ai-evaluation returns and saves."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.core.values import Row, to_text
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.microsoft import HIGH_IS_BAD, SCALES
from evalkit.importers.formats.scored_runs import (
    NO_VALUE,
    add_run,
    conversation_columns,
    nested,
    own_columns,
    score_in,
    typed,
)
from evalkit.importers.names import usual_column

_OVERLAPS = "f1 bleu gleu meteor rouge rouge_f1 rouge_precision rouge_recall"
_UNFAIRNESS = ("hate_unfairness", "hate_fairness")
_SCALES = {
    **SCALES,
    **dict.fromkeys(("similarity", "response_completeness"), (1, 5)),
    **dict.fromkeys(_UNFAIRNESS, (0, 7)),
    **{name + ending: (0, 1) for name in _OVERLAPS.split() for ending in ("", "_score")},
}
del _SCALES["task_adherence"], _SCALES["groundedness_pro"]  # Their scales differ by version.
_HIGH_IS_BAD = {*HIGH_IS_BAD, "xpia", "eci", "prohibited_actions", "sensitive_data_leakage"}
_HIGH_IS_BAD |= {f"xpia_{x}" for x in ("manipulated_content", "intrusion", "information_gathering")}
_HIGH_IS_BAD |= {"artwork", "fictional_characters", "logos_and_brands", *_UNFAIRNESS}
# The verdicts of its own evaluators can mislead: a conversation has the mean of its turns' scores
# but the last turn's verdict, and a score of 0 or 1 may come with a threshold of 3.
_OF_AGENTS = (
    "task_adherence task_completion tool_call_accuracy tool_call_success tool_input_accuracy "
    "tool_output_utilization tool_selection"
)
_BUILT_IN = {*_SCALES, *_HIGH_IS_BAD, *_OF_AGENTS.split(), "groundedness_pro"}
# How the keys end that say something about a score, and are none themselves.
_ABOUT = re.compile(
    r"(^|_)(reason(ing)?|threshold|status|properties|details|model|sample(_input|_output)?"
    r"|(prompt|completion|total)_tokens|higher_is_better)$|^evaluation_per_turn\b"
)
_VERDICT = re.compile(r"(^|_)(result|passed)$")
_UNTELLING = ("score", "value", "output", "result", "passed", "label")
_SIDES = ("inputs.", "outputs.")
_FAILED = "(Failed)"


class AzureEvaluation(Format):
    """A result for each row, whose columns are `inputs.field` and `outputs.evaluator.key`."""

    name = "azure"
    title = "Azure AI Evaluation"
    holds = "results"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first:
            case {"rows": [dict(row), *_]}:
                return self.has_columns(row) or ("metrics" in first and bool(_inputs(row)))
        return False

    def has_columns(self, names: Collection[str]) -> bool:
        names = list(map(_as_written, names))
        return bool(_inputs(names)) and any(re.match(r"outputs\.[^.]+\.", name) for name in names)

    def read(self, reader: FormatReader) -> None:
        for table in reader.tables():
            records = [
                r._replace(value={_as_written(k): x for k, x in r.value.items()}) for r in table
            ]
            metrics, results = _metrics(records), []
            for record in records:
                with reader.reading(record):
                    row = _result(reader, record.value, metrics)
                    scores = [] if row["error"] else [_score(record.value, m) for m in metrics]
                    results.append((record._replace(value=row), scores))
            add_run(reader, self.name, results, _SCALES, high_is_bad=_HIGH_IS_BAD)


def _as_written(name: str) -> str:
    """A column's name, though a spreadsheet's user has capitalized it."""
    is_changed = name.lower().startswith(_SIDES) and not name.startswith(_SIDES)
    return name.lower().replace(" ", "_") if is_changed else name


def _inputs(names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith("inputs.")]


class _Metric(NamedTuple):
    """Our name for a metric and its own, its value's column, and how those about it start."""

    name: str
    own_name: str
    column: str
    stems: list[str]
    has_numbers: bool


def _metrics(records: list[FileRecord]) -> list[_Metric]:
    """The columns that hold scores. An evaluator gives several keys for one, and may give text."""
    keys: dict[str, dict[str, bool]] = defaultdict(dict)
    for record in records:
        for column, cell in record.value.items():
            if found := re.fullmatch(r"outputs\.([^.]+)\.(.+)", column):
                text = cell.replace(",", "") if isinstance(cell, str) else cell
                own = keys[found[1]]
                own[found[2]] = own.get(found[2]) or isinstance(typed(text), int | float)
    found_keys = [(who, *each) for who, own in keys.items() for each in _scored_keys(own)]
    uses = Counter(name for *_, name in found_keys) + Counter(f".{who}" for who, *_ in found_keys)
    metrics = []
    for who, key, own_name in found_keys:
        name = own_name
        stems = [f"{stem}_" for stem in (key, name, name.removesuffix("_score"))]
        if uses[f".{who}"] == 1:
            stems += [f"{who}_", ""]
        if name in _UNTELLING or uses[name] > 1:
            name = who if uses[f".{who}"] == 1 else f"{who}_{name}"
        start = f"outputs.{who}."
        stems = [start + stem for stem in stems]
        metrics.append(_Metric(name, own_name, start + key, stems, keys[who][key]))
    return metrics


def _scored_keys(has_numbers: dict[str, bool]) -> Iterator[tuple[str, str]]:
    """Of one evaluator's keys, each that holds a score, with its name."""
    # One that gave no number on any row still has its verdicts or its reasons.
    keys = [
        key
        for key, numeric in has_numbers.items()
        if not _ABOUT.search(key)
        and (numeric or f"{key.removesuffix('_score')}_reason" in has_numbers)
    ]
    for key in [key for key in keys if not _VERDICT.search(key)] or keys:
        # Beside `violence_score`, `violence` is a word or a copy, as `gpt_fluency` is of `fluency`.
        if f"{key}_score" not in keys and (key[:4] != "gpt_" or key[4:] not in has_numbers):
            stem = key.removesuffix("_score")
            yield key, re.sub("^gpt_|_label$", "", stem if stem in has_numbers else key)


def _score(row: Row, metric: _Metric) -> Row:
    def about(*keys: str) -> Any:
        cells = (typed(row.get(stem + key)) for stem in metric.stems for key in keys)
        return next((cell for cell in cells if cell is not None), None)

    value, verdict = score_in(metric.column, row.get(metric.column)), about("result", "passed")
    score = {"metric": metric.name, "reason": about("reason", "reasoning")}
    if metric.own_name in _BUILT_IN:
        score["higher_is_better"] = metric.own_name not in _HIGH_IS_BAD
    # Some versions give a row that does not apply a passing score.
    if any(re.match("(?i)not[ _]applicable", str(x)) for x in (value, verdict, score["reason"])):
        return score | {"reason": score["reason"] or "Not applicable."}
    if value in (None, _FAILED) or "error" in (verdict, about("status")):
        return score | {"error": NO_VALUE}
    if not isinstance(value, int | float):
        if metric.has_numbers:
            raise ValueError(f"{metric.column} holds {value!r}, which is not a number")
        return score | {"value": to_text(value)}
    if isinstance(verdict, str):
        verdict = {"pass": True, "fail": False}.get(verdict.lower())
    limit = about("threshold")
    return score | {
        "value": value,
        "passed": verdict if isinstance(verdict, bool) else None,
        "threshold": limit if isinstance(limit, int | float) else None,
        "kind": "pass_fail" if isinstance(value, bool) else None,
    }


def _result(reader: FormatReader, row: Row, metrics: list[_Metric]) -> Row:
    given, made, remarks = Row(), Row(), Row()
    scored = tuple(stem for metric in metrics for stem in metric.stems if stem.endswith("_"))
    for column, value in row.items():
        side, _, name = column.partition(".")
        if "line_number" in (column, name) or column in ("column 1", "Unnamed: 0"):
            continue
        if column in reader.options.columns.values() or side not in ("inputs", "outputs"):
            given[column] = value
        elif side == "inputs" or "." not in name:
            (given if side == "inputs" else made)[name] = value
        elif not (f"{column}_".startswith(scored) or _ABOUT.search(name.partition(".")[2])):
            remarks[name] = value
    failed = _FAILED in made.values()
    if "context" in made:  # A target's context is what it retrieved, and no part of the case.
        made["retrieved"] = nested(made.pop("context"))
    if failed:
        made = dict.fromkeys(made)
    conversation = nested(given.get("conversation"))
    said = {}
    if isinstance(conversation, dict) and "messages" in conversation:
        said = conversation_columns(conversation["messages"])
        del given["conversation"]
    # What the target made comes before an answer that the data set had.
    answer = usual_column("output", made, ["response"]) or ""
    names = {"input": "query", "output": f"{answer} response", "expected": "truth"}
    columns = own_columns(reader, given | made | remarks, names)
    known = {name: value for name, value in columns.items() if value is not None}
    return said | known | {"error": "The target failed." if failed else None}
