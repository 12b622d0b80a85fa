"""An optimization's record in words and tables: the verdict, the change and the candidates."""

import html
import statistics

import pandas as pd

from evalkit.display.cards import Card
from evalkit.display.diff import Piece, word_diff
from evalkit.display.formats import Unit, counted, interval, quantity, shorten
from evalkit.display.transcript import clipped
from evalkit.optimize.gain import Finding
from evalkit.optimize.prompt_parts import unified_diff
from evalkit.optimize.record import Record, candidate_of, finding_of
from evalkit.optimize.state import BASELINE

_STOPS = {
    "max_calls": "The search ran until max_calls.",
    "max_candidates": "The search ran until max_candidates.",
    "budget_usd": "The search ran until budget_usd.",
    "no_failures": "The search stopped, because the best candidate fails no training case.",
    "stalled": "The search stopped, because its proposals brought nothing new.",
}
GAIN_COLUMNS = ("n", "baseline_mean", "mean", "diff", "low", "high", "wins", "losses", "verdict")
_CANDIDATE_COLUMNS = ("parent", "status", "score", "observed", "cases", "wins", "losses", "errors")
_SHOWN_CANDIDATES, _SHOWN_LETTERS = 12, 20_000
_STYLE = """
.ek.ek .ek-sides{display:grid;grid-template-columns:1fr 1fr;gap:2px 12px;margin:6px 0 12px;
max-width:160ch}
.ek.ek .ek-sides small{opacity:.7;margin-top:4px;overflow-wrap:anywhere}
.ek.ek .ek-sides div{white-space:pre-wrap;overflow-wrap:anywhere;padding:6px 10px;
border:1px solid #8884;border-radius:6px;max-height:24em;overflow-y:auto}
""".replace("\n", "")


def score_unit(record: Record) -> Unit:
    """A score is a percentage if it is made of pass rates alone."""
    return "percent" if set(record["weights"]) <= set(record["pass_fail"]) else "number"


def winning_changes(record: Record) -> dict[str, tuple[str, str]]:
    """The old and new text of each part in which the winner differs from the baseline."""
    return candidate_of(record, record["best"]).changes_from(candidate_of(record, BASELINE))


def metric_table(finding: Finding) -> pd.DataFrame:
    """The score and each metric on the test cases."""
    gains = [("score", finding.gain), *finding.metrics.items()] if finding.gain.n else []
    rows = [(name, *(getattr(gain, column) for column in GAIN_COLUMNS)) for name, gain in gains]
    return pd.DataFrame(rows, columns=["metric", *GAIN_COLUMNS])


def candidate_table(record: Record) -> pd.DataFrame:
    """A row for each candidate, in the order in which they were proposed."""
    rows = []
    for number, stored in enumerate(record["candidates"]):
        candidate = candidate_of(record, number)
        changes = candidate.changes_from(candidate_of(record, candidate.parent or BASELINE))
        row = {
            "candidate": number,
            **{name: stored[name] for name in (*_CANDIDATE_COLUMNS, "model", "rationale")},
            "diff": unified_diff(changes),
            "breach": stored["breach"],
        }
        metrics = stored["metrics"].items()
        rows.append(row | {f"mean_{name}" if name in row else name: v for name, v in metrics})
    return pd.DataFrame(rows).astype({"parent": "Int64", "score": float, "observed": float})


def verdict_card(name: str, record: Record) -> Card:
    """What the test showed, and what the search took."""
    finding = finding_of(record)
    table = metric_table(finding)
    if len(record["weights"]) == 1 and set(record["weights"]) <= set(record["pass_fail"]):
        table = table.iloc[1:]  # The score only repeats that metric.
    facts = {
        "status": record["status"],
        "verdict": finding.gain.verdict if "finding" in record else None,
        "candidates": len(record["candidates"]) - 1,
        "runs": record["runs"],
        "cost": record["dollars"] or None,
    }
    units: dict[str, Unit] = dict.fromkeys(record["pass_fail"], "percent")
    return Card(
        f"Optimization {name}",
        None if table.empty else table,
        facts={name: value for name, value in facts.items() if value is not None},
        sentences=_verdict(record, finding),
        notes=_notes(record, finding),
        units={"score": score_unit(record)} | units,
    )


def diff_text(record: Record) -> str:
    """The winner's patch, without the control codes that a model could aim at a terminal."""
    patch = unified_diff(winning_changes(record))[:_SHOWN_LETTERS]
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in patch)


def details_html(record: Record) -> str:
    """The winner beside the baseline, and the candidates that mattered most."""
    return _diff_html(record) + _candidate_card(record).html()


def _verdict(record: Record, finding: Finding) -> list[str]:
    gain, unit = finding.gain, score_unit(record)
    if record["status"] == "in_progress":
        return ["The search is under way. Nothing has been tested yet."]
    if record["status"] != "completed":
        cause = record.get("error") or "It was interrupted."
        return [cause, "The best so far is untested. The same call resumes the search."]
    if record["best"] == BASELINE:
        breach = record["candidates"][BASELINE]["breach"]
        unused = ", so the test cases were not used" * (not record.get("test"))
        said = [f"No candidate beat the baseline{unused}."]
        return said + [f"The baseline's {breach}, and no candidate kept within it."] * bool(breach)
    if not gain.n:
        return ["The winner could not be tested: no test case was scored for both prompts."]
    size = quantity(gain.diff, unit, signed=True)
    if not record["holdout"]:
        return [
            f"The winner scores {size} on the training cases. They also chose it, so that "
            "overstates its gain, and proves nothing."
        ]
    figures = (
        f"{size} (95% interval {interval(gain.low, gain.high, unit, signed=True)}) on "
        f"{counted(gain.n, 'test case')}; {gain.wins:,} improved and {gain.losses:,} got worse"
    )
    if finding.breaches:
        return [f"The winner breaks a rule: {'; '.join(finding.breaches)}. It scores {figures}."]
    if gain.verdict == "unclear":
        return [f"The test cannot tell the winner from the baseline: {figures}."]
    return [f"The winner is {gain.verdict} than the baseline: {figures}."]


def _notes(record: Record, finding: Finding) -> list[str]:
    cases, notes = record["cases"], []
    if record["holdout"]:
        notes.append(
            f"{cases['train']:,} training, {cases['validation']:,} validation and "
            f"{cases['test']:,} test cases."
        )
    if record["status"] == "completed":
        notes = [" ".join([*notes, _STOPS[record["stop_reason"]]])]
    if len(weights := record["weights"]) > 1:
        parts = ", ".join(f"{name} × {weight:g}" for name, weight in weights.items())
        notes.append(f"The score is the weighted mean of {parts}, each rescaled to 0 to 1.")
    tested = record.get("test", [])
    old, new = (sum(bool(row[side]) for row in tested) for side in ("baseline_error", "error"))
    if old or new:
        notes.append(
            f"Errors count as 0: the baseline had {old:,} in the test, the winner {new:,}."
        )
    if 0 < len(tested) < cases["test"]:
        notes.append(f"Only {len(tested):,} test cases were run and scored for both prompts.")
    if rejected := record["rejected"]:
        commonest = statistics.mode(rejected)
        notes.append(f"{counted(len(rejected), 'proposal')} could not be used. {commonest}")
    if record["weak_test"] and finding.gain.n and finding.gain.verdict == "unclear":
        notes.append(record["weak_test"])
    return notes


def _candidate_card(record: Record) -> Card:
    table = candidate_table(record)
    led = table["status"].isin(["best", "baseline", "overtaken"])
    ranked = table.assign(led=led).sort_values(["led", "score"], ascending=False)
    shown = table.loc[sorted({BASELINE, record["best"], *ranked.index[:_SHOWN_CANDIDATES]})]
    change = shown["rationale"].fillna(shown["diff"].map(_changed_lines))
    columns = ["candidate", "parent", "status", "score", "cases", "wins", "losses"]
    columns += [name for name in ("errors", "breach") if shown[name].any()]
    note = "Scores are estimates from the validation cases. Wins and losses are against the parent."
    if shown["score"].max() > table["score"][record["best"]]:
        note += " A higher estimate is not enough to lead: that takes wins on the same cases."
    if len(shown) < len(table):
        note += f" These are {len(shown)} of the {len(table):,} rows of .candidates."
    return Card(
        "Candidates",
        shown[columns].assign(change=change),
        units={"score": score_unit(record)},
        notes=[note],
    )


def _changed_lines(patch: str) -> str:
    lines = (line for line in patch.splitlines() if not line.startswith(("+++ ", "--- ")))
    return shorten(" ".join(line for line in lines if line.startswith(("+", "-"))), 400)


def _diff_html(record: Record) -> str:
    rows = []
    for part, (old, new) in winning_changes(record).items():
        diff = word_diff(clipped(old, _SHOWN_LETTERS), clipped(new, _SHOWN_LETTERS))
        name = html.escape(part)
        rows.append(
            f"<small>{name}, baseline</small><small>{name}, winner</small>"
            f"<div>{_marked(diff.old, 'ek-bad')}</div><div>{_marked(diff.new, 'ek-good')}</div>"
        )
    if not rows:
        return ""
    return (
        f'<div class="ek mathjax_ignore tex2jax_ignore"><style>{_STYLE}</style>'
        f'<div class="ek-title">What changed</div><div class="ek-sides">{"".join(rows)}</div></div>'
    )


def _marked(pieces: list[Piece], tone: str) -> str:
    texts = ((html.escape(piece.text), piece.changed) for piece in pieces)
    marked = (f'<span class="{tone}">{text}</span>' if changed else text for text, changed in texts)
    return "".join(marked) or "<small>none</small>"
