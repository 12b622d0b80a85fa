"""The steps behind a row, as a tree with times and costs."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from evalkit.core.values import Row
from evalkit.display.formats import quantity
from evalkit.display.transcript import ShownFiles, answered, as_turn, clipped, turn_record
from evalkit.display.views.payload import Payload
from evalkit.store import schema
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.views import POSITION

_NAME_LETTERS = 200


def step_trees(
    of: Selection, rows: Sequence[Row], files: ShownFiles, *, most: int = 300, letters: int = 1000
) -> dict[str, list[Payload]]:
    """For the id of each row that has steps, those from the top of the tree down.

    Args:
        of: The dataset that the rows are from.
        rows: The rows.
        files: Takes the files that the steps hold.
        most: The most steps of one row. Those that failed are the last to be left out.
        letters: The most characters of a step's input, of its output and of its error.
    """
    ours, theirs = schema.STEP_LINKS.get(of.stored_table, ("id", None))
    keys = sorted({row[ours] for row in rows} - {None})
    if not (theirs and keys and of.store.flush()["steps"]):
        return {}
    # Long texts are cut as they are read, with room to spare for the JSON around their words.
    texts = ", ".join(f"left({x}, {8 * letters:d}) as {x}" for x in ("input", "output", "error"))
    wanted = Selection(of.store, "steps").matching({theirs: keys})
    steps = (
        wanted.with_columns("input", POSITION)
        .query(f"""
        select {theirs} as key, id, parent_id, log_id, name, kind, duration_ms, json_fields,
            {texts}, epoch_us(created_at) / 1000 as start
        from rows order by {IN_ORDER}""")
        .to_pylist()
    )
    costs = {}
    if called := [step["log_id"] for step in steps if step["log_id"]]:
        logs = Selection(of.store, "logs").matching({"id": called})
        costs = dict(
            zip(*logs.query("select id, cost from rows").to_pydict().values(), strict=True)
        )

    traces = defaultdict(list)
    for step in steps:
        traces[step["key"]].append(step | {"cost": costs.get(step["log_id"])})
    trees = {key: _tree(trace, files, most, letters) for key, trace in traces.items()}
    return {row["id"]: _marked(trees[row[ours]], row["id"]) for row in rows if row[ours] in trees}


def _tree(trace: list[Row], files: ShownFiles, most: int, letters: int) -> list[Payload]:
    ordered = _depth_first(trace)
    for step in ordered:
        step["unpriced"] = step["kind"] == "model" and step["cost"] is None and not step["error"]
        step["holds_failure"] = False
    for step in reversed(ordered):  # Children come before their parents, and pass their sums up.
        if parent := step["parent"]:
            if step["cost"] is not None:
                parent["cost"] = (parent["cost"] or 0) + step["cost"]
            parent["unpriced"] |= step["unpriced"]
            parent["holds_failure"] |= step["holds_failure"] or step["error"] is not None

    timed = [step for step in ordered if step["start"] is not None]
    first = min((step["start"] for step in timed), default=0)
    span = max((s["start"] + (s["duration_ms"] or 0) - first for s in timed), default=0) or 1

    def record(step: Row) -> Payload:
        failed, cost, duration = step["error"] is not None, step["cost"], step["duration_ms"]
        turns = [as_turn("input", _value(step, "input")), *answered(_value(step, "output"))[-1:]]
        said = (turn_record(turn, letters, files) for turn in turns)
        found = {
            "id": step["id"],
            "log_id": step["log_id"],
            "name": clipped(step["name"] or "(unnamed)", _NAME_LETTERS),
            "kind": clipped(step["kind"], _NAME_LETTERS),
            "depth": step["depth"],
            "duration": None if duration is None else quantity(duration, "ms"),
            "cost": None if cost is None else "≥ " * step["unpriced"] + quantity(cost, "dollars"),
            # Where it lies in the trace's time, as shares of the whole.
            "bar": None
            if step["start"] is None
            else [round((step["start"] - first) / span, 3), round((duration or 0) / span, 3)],
            "error": clipped(step["error"] or "It failed.", letters) if failed else None,
            # An error is raised again by each step above, and this is where it began.
            "is_cause": (failed and not step["holds_failure"]) or None,
            "turns": [
                turn | {"role": role}
                for role, turn in zip(("input", "output"), said, strict=True)
                if turn["text"] or len(turn) > 2
            ],
        }
        return {name: value for name, value in found.items() if value is not None}

    def importance(place: int) -> tuple[bool, int, int]:
        step = ordered[place]
        return not (step["holds_failure"] or step["error"] is not None), step["depth"], place

    kept = sorted(sorted(range(len(ordered)), key=importance)[:most])
    left_out = [{"left_out": len(ordered) - len(kept)}] * (len(kept) < len(ordered))
    return [*(record(ordered[place]) for place in kept), *left_out]


def _depth_first(trace: list[Row]) -> list[Row]:
    """Each step with its `depth` and `parent`, before its children, and those in order of start."""
    ids, children = {step["id"] for step in trace}, defaultdict(list)
    for step in trace:
        children[step["parent_id"]].append(step)
    ordered: dict[str, Row] = {}
    # An import may lack a step's parent, or have parents that form a circle.
    for top in sorted(trace, key=lambda step: step["parent_id"] in ids):
        waiting: list[tuple[Row, Row | None]] = [(top, None)]
        while waiting:
            step, parent = waiting.pop()
            if step["id"] not in ordered:
                step |= {"parent": parent, "depth": parent["depth"] + 1 if parent else 0}
                ordered[step["id"]] = step
                waiting += [(child, step) for child in reversed(children[step["id"]])]
    return list(ordered.values())


def _value(step: Row, name: str) -> Any:
    try:
        return json.loads(step[name]) if name in (step["json_fields"] or ()) else step[name]
    except ValueError:  # It was cut short.
        return step[name]


def _marked(tree: list[Payload], row_id: str) -> list[Payload]:
    """A tree in which the step that is the row itself, if there is one, says so."""

    def shown(step: Payload) -> Payload:
        rest = {name: value for name, value in step.items() if name not in ("id", "log_id")}
        return rest | {"is_this": True} if row_id in (step.get("id"), step.get("log_id")) else rest

    return list(map(shown, tree))
