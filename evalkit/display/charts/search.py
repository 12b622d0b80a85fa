"""How a search for a prompt went: score against spend."""

from typing import Any

from evalkit.display.charts import theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import caveat
from evalkit.display.formats import counted, quantity
from evalkit.display.optimization import score_unit
from evalkit.optimize.record import Record, finding_of


def search_chart(name: str, record: Record, by_cost: bool) -> Figure:
    """A dot for each candidate, a line for the best so far, and the two test scores at its end."""
    title = f"The search for {name}"
    candidates = {
        n: each for n, each in enumerate(record["candidates"]) if each["score"] is not None
    }
    if not candidates:
        return theme.empty(title, "No candidate has been scored yet.")
    if by_cost and not record["dollars"]:
        return theme.empty(title, "No call had a known cost. Plot against runs: .plot(x='runs').")
    spend, unit = "dollars" if by_cost else "runs", score_unit(record)

    def describe(number: int) -> str:
        each = candidates[number]
        score = f"{quantity(each['score'], unit)}, from {counted(each['cases'], 'case')}"
        return theme.hover(
            f"Candidate {number}: {each['status']}", score, caveat(each), each["rationale"] or ""
        )

    leads = [lead for lead in record["leads"] if lead["candidate"] in candidates]
    lead_scores = [candidates[lead["candidate"]]["score"] for lead in leads]
    traces: list[dict[str, Any]] = [
        {
            "name": "candidate",
            "mode": "markers",
            "x": [each[f"{spend}_before"] for each in candidates.values()],
            "y": [each["score"] for each in candidates.values()],
            "marker": {"color": theme.tint(theme.NEUTRAL, 0.7), "size": 7},
            "hovertext": [describe(number) for number in candidates],
            "hoverinfo": "text",
            "customdata": list(candidates),
        },
        {
            "name": "best so far",
            "mode": "lines",
            "x": [*(lead[spend] for lead in leads), record[spend]],
            "y": [*lead_scores, *lead_scores[-1:]],
            "line": {"color": theme.GOOD, "width": 2, "shape": "hv"},
            "hoverinfo": "skip",
        },
    ]
    traces += theme.rings(
        [(each[f"{spend}_before"], each["score"], each["errors"]) for each in candidates.values()]
    )
    gain = finding_of(record).gain
    if gain.n and record["holdout"]:
        sides = {"baseline": (gain.baseline_mean, "diamond-open"), "winner": (gain.mean, "diamond")}
        traces += [
            {
                "name": f"{side}, on the test",
                "mode": "markers",
                "x": [record[spend]],
                "y": [score],
                "marker": {"color": theme.PALETTE[1], "size": 12, "symbol": symbol},
                "hovertext": theme.hover(f"The {side}, on the test", quantity(score, unit)),
                "hoverinfo": "text",
            }
            for side, (score, symbol) in sides.items()
        ]
    return theme.figure(
        [{"type": "scatter", "cliponaxis": False, **trace} for trace in traces],
        title,
        "Dots and line are estimates from the cases that chose the winner, so they flatter it.",
        height=360,
        showlegend=True,
        xaxis=theme.axis("dollars", "spent") if by_cost else theme.axis("number", "cases run"),
        yaxis=theme.axis(unit, "score"),
    )
