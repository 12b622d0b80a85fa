"""What an analysis found, in words: comparisons, slices, and a judge's agreement with people."""

from evalkit.analysis.agreement import RaterStatistics
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast, outlook
from evalkit.analysis.gate import why_nothing, why_stale
from evalkit.analysis.slices import SMALLEST, Search
from evalkit.display.cards import Card
from evalkit.display.formats import Unit, counted, quantity, unit_of, units_of
from evalkit.stats.verdicts import Decision

MOST_SENTENCES = 8


def urgency(verdict: object) -> int:
    """A key that sorts what got worse first, then what got better, then the rest."""
    return 0 if verdict == "worse" else 1 if verdict == "better" else 2


def sentences(comparison: Evidence) -> list[str]:
    """What each row of the comparison's table says."""
    return [_sentence(comparison, *finding) for finding in comparison.findings]


def ranked(comparison: Evidence) -> list[tuple[str, str]]:
    """Each verdict with its sentence, the most urgent first. A label's share only has a "shift"."""
    pairs = zip(comparison.df()["verdict"].fillna("shift"), sentences(comparison), strict=True)
    return sorted(pairs, key=lambda pair: urgency(pair[0]))


def notes(comparison: Evidence) -> list[str]:
    """What a reader should know of how the comparison was made."""
    contrasts, said = comparison.contrasts, list(comparison.notes)
    for side in comparison.pairing.sides:
        if comparison.runs.is_stale(side.cells):
            said.append(why_stale(side))
        if not_run := comparison.runs.not_run(side.cells):
            said.append(f"{side.label} is partial: {counted(not_run, 'result')} not run.")
    for contrast in contrasts:
        name, seen = contrast.side.label, contrast.coverage
        if not contrast.paired and seen.lacking:
            said.append(
                f"{name} and {comparison.baseline} share no case with the same name and content, "
                "so they are compared unpaired: harder cases on one side would look like a loss."
            )
        elif seen.lacking or seen.added:
            said.append(
                f"Left out: {counted(seen.lacking, 'case')} that only {comparison.baseline} ran "
                f"and {seen.added:,} that only {name} ran. An edited case counts in both."
            )
        if contrast.measure.evaluator:
            said.append(
                f"The evaluator of {contrast.metric} differs between the runs, and is part of "
                f"what changed: {contrast.measure.evaluator}."
            )
    if any(contrast.anytime for contrast in contrasts):
        said.append(
            "A run was free to stop early, and the intervals are wider to allow for that. Trust "
            "them over the difference itself, which an early stop tends to overstate."
        )
    if comparison.level > 0.951:
        said.append(
            f"The intervals are 95% for the whole table, so each is drawn at "
            f"{100 * comparison.level:.4g}%, and p is adjusted to match."
        )
    return list(dict.fromkeys(said))


def comparison_card(comparison: Evidence) -> Card:
    """The verdicts in words, then the table, then the notes."""
    if not comparison.contrasts:
        return Card(
            "Comparison", sentences=[why_nothing(comparison.pairing.sides)], notes=notes(comparison)
        )
    table, said = comparison.df(), sentences(comparison)
    if len(said) > MOST_SENTENCES:  # The table has the rest.
        said = [sentence for _, sentence in ranked(comparison)[:MOST_SENTENCES]]
    columns = ["variant", "metric", "verdict", "n", "baseline_mean", "mean", "diff", "low", "high"]
    columns += ["p", "wins", "losses"] if table["paired"].any() else ["p"]
    counts = ("unpaired", "errors", "not_run")
    columns += [name for name in counts if name in table and table[name].any()]
    return Card(
        f"Comparison by {', '.join(comparison.by)}, against {comparison.baseline}",
        table[columns],
        sentences=said,
        notes=notes(comparison),
        units=units_of(table),
    )


def _sentence(comparison: Evidence, contrast: Contrast, decision: Decision) -> str:
    name, baseline, metric = contrast.side.label, comparison.baseline, contrast.metric
    if decision.diff is None:
        why = "no case has a value on both sides" if contrast.paired else "one has no values"
        return f"{name} cannot be compared with {baseline} on {metric}: {why}{_errors(contrast)}."

    if not contrast.measure.higher_is_better:
        metric += " (lower is better)"
    if decision.verdict == "unclear":
        claim = f"{name} is not clearly different from {baseline} on {metric}"
    elif contrast.measure.label is None:
        claim = f"{name} is {decision.verdict} than {baseline} on {metric}"
    else:
        claim = (
            f"{name} has {metric} {'more' if decision.diff > 0 else 'less'} often than {baseline}"
        )

    unit = unit_of(contrast.metric, contrast.measure.scale.kind)
    if decision.low is None or decision.high is None:
        spread = "too few differing values for an interval"
    else:
        low, high = (_end(end, unit) for end in (decision.low, decision.high))
        spread = f"95% interval {low} to {high}"
    size = _amount(decision.diff, unit)
    text = f"{claim}: {size} ({spread}); {_counts(comparison, contrast)}{_errors(contrast)}."
    if decision.verdict == "unclear":
        text += _what_it_would_take(comparison, contrast, unit)
    return text


def _counts(comparison: Evidence, contrast: Contrast) -> str:
    noun = comparison.pairing.units.noun
    if contrast.wins is None or contrast.losses is None:
        return f"{counted(contrast.n, noun)} against {contrast.samples[0].n:,}, unpaired"
    up, down = "better", "worse"
    if contrast.measure.label is not None:
        up, down = "gained it", "lost it"
    elif contrast.measure.scale.kind == "pass_fail" and not contrast.samples[0].averaged:
        up, down = "fixed", "broken"
    counts = f"{counted(contrast.wins, noun)} {up}, {contrast.losses:,} {down}"
    alone = contrast.coverage.unpaired
    return f"{counts}; {counted(alone, 'case')} on one side only" if alone else counts


def _errors(contrast: Contrast) -> str:
    seen = contrast.coverage
    if not (seen.errors or seen.baseline_errors):
        return ""
    return f"; {counted(seen.errors, 'error')} against {seen.baseline_errors:,}"


def _what_it_would_take(comparison: Evidence, contrast: Contrast, unit: Unit) -> str:
    if contrast.ignoring_errors and contrast.ignoring_errors.sign(1 - comparison.level):
        return " The errors alone could explain the difference, so the interval allows for them."
    plan = outlook(contrast, 1 - comparison.level)
    if plan is None:
        return ""
    detectable, goal = (_amount(size, unit).lstrip("+") for size in (plan.detectable, plan.goal))
    needed = counted(round(plan.needed, 2 - len(str(plan.needed))), comparison.pairing.units.noun)
    smaller = "half that" if plan.goal == plan.detectable / 2 else f"one of {goal}"
    return (
        f" It could have detected a difference of about {detectable}; {smaller} would take "
        f"about {needed}{'' if contrast.paired else ' on each side'}."
    )


def _amount(value: float, unit: Unit) -> str:
    return quantity(value, unit, signed=True).replace(" pts", " points")


def _end(value: float, unit: Unit) -> str:
    return quantity(value, unit, signed=True).removeprefix("+").removesuffix(" pts")


_MEANINGS = {
    "accuracy": "share of rows with the same answer",
    "kappa": "agreement beyond chance (Cohen)",
    "alpha": "agreement beyond chance (Krippendorff)",
    "human_alpha": "the same, among the people alone",
    "pearson": "correlation of values",
    "spearman": "correlation of ranks",
    "kendall": "correlation of orderings",
}


def slices_card(search: Search) -> Card:
    """The slices that were found, or that none was."""
    table, tested = search.df(), counted(search.tested, "slice")
    what = "did worse than the rest"
    if "diff" in table:
        what = f"lost ground and {what}"
    if not search.tested:
        why = f"No tag, metadata value, scenario group or length sets {SMALLEST} cases apart."
        return Card("Slices", sentences=[why])
    if table.empty:
        return Card("Slices", sentences=[f"Of {tested} tested, none {what} beyond chance."])
    units = units_of(table)
    table["rest"] = [
        quantity(rest, units[metric], signed="diff" in table)
        for rest, metric in zip(table["rest"], table["metric"], strict=True)
    ]
    return Card(
        "Slices",
        table,
        sentences=[f"Of {tested} tested, {len(table):,} {what} beyond chance."],
        notes=[
            "rest is the value on all other cases. q allows for how many slices were tested, and "
            "the intervals do not. Index this object, as in [0], to open a slice as a dataset."
        ],
        units=units,
    )


def agreement_card(agreement: RaterStatistics) -> Card:
    """Each statistic with its interval and what it means."""
    table = agreement.df().drop(columns="n").round(3)
    facts = {"rows": agreement.n} | ({"judge errors": agreement.errors} if agreement.errors else {})
    notes = ["1 is perfect agreement. For all but accuracy, 0 is what chance would give."]
    if agreement.confusion is not None:
        notes.append("The counts of each pair of answers are in .confusion.")
    return Card(
        f"Agreement of {agreement.judge} with {', '.join(agreement.humans)}",
        table.assign(meaning=table["statistic"].map(_MEANINGS)),
        facts=facts,
        notes=notes,
    )
