"""deepeval's test runs: `.deepeval/.latest_test_run.json`, and the files of its results folder."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from evalkit.core.message import ToolCall
from evalkit.core.values import Row, present
from evalkit.importers.formats.format import Format, FormatReader, metric_name
from evalkit.importers.formats.scored_runs import NO_VALUE, add_run, conversation_columns
from evalkit.importers.formats.values import milliseconds

_POSITION = re.compile(r"(conversational_)?test_case_?\d+")


class DeepEval(Format):
    """A result for each test case, with `pass` and a metric for each of its own."""

    name = "deepeval"
    holds = "results"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first.get("testRunData", first):
            case {"testCases": list(), "conversationalTestCases": list()}:
                return True
            case {"testCases": [{"metricsData": _} | {"metricsMetadata": _}, *_]}:
                return True
            case {
                "cases": [{"entry": _, "metricsData": _}, *_]
            }:  # As its TypeScript package saves.
                return True
        return first.keys() == {"testRunLink"}

    def read(self, reader: FormatReader) -> None:
        for whole in reader.records():
            if whole.value.keys() == {"testRunLink"}:
                reader.reject(
                    whole,
                    "it holds only a link, as deepeval uploaded the run. Import "
                    ".latest_run_full.json, or a file of DEEPEVAL_RESULTS_FOLDER.",
                )
                continue
            with reader.reading(whole):
                run = whole.value.get("testRunData", whole.value)
                cases = [*run.get("testCases", ()), *run.get("conversationalTestCases", ())]
                cases += [each["entry"] for each in run.get("cases", ())]
                uses, results = Counter(case.get("name") for case in cases), []
                for record in whole.parts(cases, "test case"):
                    with reader.reading(record):
                        row = _result(run, record.value, uses[record.value.get("name")] == 1)
                        scores = [] if "error" in row else list(_scores(record.value))
                        results.append((record._replace(value=row), scores))
                scales = {metric_name(s["metric"]): (0, 1) for _, own in results for s in own}
                add_run(reader, self.name, results, scales, name=run.get("identifier"))


def _result(run: Row, case: Row, has_own_name: bool) -> Row:
    settings = dict(run.get("hyperparameters") or {})
    model = next((key for key in settings if key.lower() in ("model", "model_name")), None)
    # A position moves when a case is added, and a test function may have several cases.
    name = None if _POSITION.fullmatch(case.get("name") or "") else case.get("name")
    own = case.get("metadata") or case.get("additionalMetadata") or {}
    return {
        "scenario": name if has_own_name else None,
        "model": settings.pop(model) if model else None,
        "params": settings or None,
        "tags": case.get("tags"),
        "expected": case.get("expectedOutput", case.get("expectedOutcome")),
        "context": case.get("context"),
        "goal": case.get("scenario"),
        "retrieved": case.get("retrievalContext"),
        "expected_tool_calls": [_tool(tool) for tool in case.get("expectedTools") or ()] or None,
        # Its runDuration is the time that the metrics took.
        "duration_ms": milliseconds(case.get("completionTime")),
        "tokens_in": case.get("inputTokenCount"),
        "tokens_out": case.get("outputTokenCount"),
        "cost": case.get("tokenCost"),
        "metadata": present(test=None if has_own_name else name, comments=case.get("comments"))
        | own
        or None,
    } | _said(case)


def _said(case: Row) -> Row:
    if "input" in case:
        said = {"input": case["input"], "output": case.get("actualOutput")}
        return said | {"tool_calls": _calls(case)} | _traced(case)
    turns = []
    for turn in case.get("turns") or case["testCases"]:
        if "role" not in turn:  # In earlier versions a turn is a question with its answer.
            turns.append({"role": "user", "content": turn["input"]})
            turn = turn | {"role": "assistant", "content": turn.get("actualOutput")}
        turns.append({"role": turn["role"], "content": turn["content"], "tool_calls": _calls(turn)})
    # A simulated user's turns differ from run to run, so the scenario alone is the case.
    return conversation_columns(turns) | ({"input": None} if case.get("scenario") else {})


def _spans(case: Row) -> list[Row]:
    """The components that ran for a traced case, in order of start."""
    lists = (spans for key, spans in (case.get("trace") or {}).items() if key.endswith("Spans"))
    return sorted((span for spans in lists for span in spans or ()), key=lambda s: s["startTime"])


def _traced(case: Row) -> Row:
    """How a traced application ended. deepeval passes one that raised, as no metric failed."""
    root = next((span for span in _spans(case) if not span.get("parentUuid")), None)
    if root is None or case.get("actualOutput") is not None:
        return {}
    if root.get("status") == "ERRORED" and root.get("output") is None:
        return {"error": root.get("error") or "The trace failed."}
    return {"output": root.get("output")}


def _tool(tool: Row | str) -> Row:
    if isinstance(tool, str):
        return {"name": tool}
    return present(name=tool["name"], arguments=tool.get("inputParameters"))


def _calls(turn: Row) -> list[Row] | None:
    if (called := turn.get("toolsCalled")) is None:
        return None
    return [ToolCall(**_tool(tool)).to_chat() for tool in called]


def _metrics(case: Row) -> Iterator[tuple[str, Row]]:
    """What was measured, each with the name of its component if it is not of the whole case."""
    for each in case.get("metricsData") or case.get("metricsMetadata") or ():
        yield "", each
    if expectations := case.get("expectationsData"):
        yield "", expectations | {"name": "Expectations"}
    for span in _spans(case):
        for each in span.get("metricsData") or ():
            yield f"{span.get('name') or span['type']} ", each


def _scores(case: Row) -> Iterator[Row]:
    metrics = [(of, each) for of, each in _metrics(case) if not each.get("skipped")]
    deciding = [each for _, each in metrics if not each.get("flaky")]
    errors = [each["error"] for each in deciding if each.get("error")]
    # It calls a case failed when a metric crashed, though nothing may be wrong with the case.
    if errors and not any(
        each.get("success") is False and not each.get("error") for each in deciding
    ):
        yield {"metric": "pass", "error": errors[0]}
    elif case.get("success") is not None:
        yield {"metric": "pass", "value": bool(case["success"])}
    for component, each in metrics:
        label = each.get("name") or each["metric"]
        name = component + re.sub(r"\s*[(\[](Conversational )?(GEval|DAG)[)\]]$", "", label)
        if each.get("error") or each.get("score") is None:
            yield {"metric": name, "error": each.get("error") or NO_VALUE}
            continue
        judge, limit = each.get("evaluationModel"), each.get("threshold")
        yield {
            "metric": name,
            "value": float(each["score"]),
            "passed": each.get("success"),
            # In strict mode the threshold is the best score itself.
            "threshold": 0.5 if each.get("strictMode") else limit,
            "reason": each.get("reason"),
            "evaluator": judge and f"deepeval's {label}, judged by {judge}",
        }
    for each in case.get("classifications") or ():
        kept = {"passed": each.get("success"), "reason": each.get("reason")}
        yield {
            "metric": each["name"],
            "value": each.get("label"),
            "error": each.get("error"),
        } | kept
