"""What an analysis found, in words: comparisons, slices, and a judge's agreement with people."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from evalkit.analysis.agreement import RATES, RaterStatistics
from evalkit.analysis.classes import confusions
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast, outlook
from evalkit.analysis.gate import corrections, not_ruled_out, why_nothing, why_stale
from evalkit.analysis.groups import grouped
from evalkit.analysis.measures import MacroF1
from evalkit.analysis.slices import SMALLEST, SliceSearch
from evalkit.display.cards import Card, escape_markdown
from evalkit.display.formats import Unit, counted, interval, quantity, unit_of, units_of
from evalkit.stats.verdicts import Decision

MOST_SENTENCES, _MOST_NAMED = 8, 4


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
    contrasts, said = comparison.contrasts, [*comparison.notes, *corrections(comparison)]
    for side in comparison.pairing.sides:
        if comparison.runs.is_stale(side.cells):
            said.append(why_stale(side))
        if not_run := comparison.runs.not_run(side.cells):
            said.append(f"{side.label} is partial: {counted(not_run, 'result')} not run.")
        if cases := comparison.runs.dropped_after(side.cells):
            said.append(f"{side.label} was dropped from a race after {counted(cases, 'case')}.")
    for column in dict.fromkeys(name for names in comparison.pairing.strata for name in names):
        names = sorted(str(key) for (key,) in grouped(comparison.pairing.sides[0].cells, [column]))
        listing = f": {', '.join(names)}" * (len(names) <= _MOST_NAMED)
        said.append(f"This pools {counted(len(names), column)}{listing}.")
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
    if comparison.rivals:
        said.append(
            "The intervals allow for the variants that these may have been picked from. If you "
            "chose them before seeing any score, keep just those with where()."
        )
    said += _commonest_confusions(comparison)
    if comparison.level > 0.951:
        said.append(
            f"The intervals are 95% for the whole table, so each is drawn at "
            f"{100 * comparison.level:.4g}%, and p is adjusted to match."
        )
    return list(dict.fromkeys(said))


def _commonest_confusions(comparison: Evidence) -> list[str]:
    """For macro-F1, the mistakes that each variant makes most."""
    said = []
    for measure in comparison.measures.values():
        if isinstance(measure.statistic, MacroF1) and len(comparison.variants) < MOST_SENTENCES:
            table = confusions(comparison.rows, measure.statistic.metric, comparison.by, limit=3)
            for label, values in comparison.keys.items():
                own = [
                    f"{row['expected']} as {row['predicted']} ({row['results']:,})"
                    for row in table.to_dict("records")
                    if all(row[column] == value for column, value in values.items())
                ]
                said += [f"{label} most often mistakes {', '.join(own[:3])}."] * bool(own)
    return said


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
    counts = ("clusters", "unpaired", "errors", "cut_off", "not_run")
    columns += [name for name in counts if name in table and table[name].any()]
    return Card(
        f"Comparison by {', '.join(comparison.by)}, against {comparison.baseline}",
        table[columns],
        sentences=said,
        notes=notes(comparison),
        units=units_of(table),
    )


def outcome_text(comparison: Evidence, problems: Sequence[str]) -> str:
    """How a check ended: why it failed, or what its pass leaves open."""
    if problems:
        return "\n  ".join(["Check failed:", *problems])
    return "\n  ".join(["Check passed.", *not_ruled_out(comparison)])


def outcome_markdown(comparison: Evidence, problems: Sequence[str]) -> str:
    """`outcome_text` as Markdown."""
    points = (f"- {escape_markdown(line)}" for line in problems or not_ruled_out(comparison))
    return f"**Check {'failed' if problems else 'passed'}.**\n\n" + "\n".join(points)


def comparison_record(comparison: Evidence) -> dict[str, Any]:
    """A comparison as plain data, for programs."""
    return {
        "by": comparison.by,
        "baseline": comparison.baseline,
        "level": comparison.level,
        "rows": comparison.df().assign(sentence=sentences(comparison)).to_dict("records"),
        "notes": notes(comparison),
    }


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
    text = f"{claim}: {figures(comparison, contrast, decision)}."
    if decision.verdict == "unclear":
        text += _direction(comparison, contrast) + _what_it_would_take(comparison, contrast, unit)
    return text


def figures(comparison: Evidence, contrast: Contrast, decision: Decision) -> str:
    """A difference with its interval, and the cases and errors behind it."""
    unit = unit_of(contrast.metric, contrast.measure.scale.kind)
    if decision.diff is None:
        return f"no value on both sides{_errors(contrast)}"
    if decision.low is None or decision.high is None:
        spread = "too few differing values for an interval"
    else:
        low, high = (_end(end, unit) for end in (decision.low, decision.high))
        spread = f"95% interval {low} to {high}"
    size = _amount(decision.diff, unit)
    counts = _counts(comparison, contrast) + _errors(contrast) + _caveats(comparison, contrast)
    return f"{size} ({spread}); {counts}"


def _caveats(comparison: Evidence, contrast: Contrast) -> str:
    """What else the sides' numbers rest on: the candidate's first, and then the baseline's."""
    units, sides, parts = comparison.pairing.units, (contrast.side, comparison.pairing.sides[0]), []
    if not units.named and any(sample.clusters for sample in contrast.samples):
        counts = [s.clusters.count if s.clusters else s.n for s in reversed(contrast.samples)]
        others = "".join(f" against {count:,}" for count in counts[1:])
        parts.append(f"{counted(counts[0], f'independent {units.cluster_noun}')}{others}")
    if contrast.response_rates:
        old, new = (quantity(rate, "percent") for rate in contrast.response_rates)
        parts.append(f"{new} of rows rated against {old}")
    happened = {"cut_off": "cut off", "cached": "replayed from the cache and not asked again,"}
    for count, words in happened.items():
        ours, theirs = (side.total(count) for side in sides)
        if ours or theirs:
            parts.append(f"{counted(ours, 'answer')} {words} against {theirs:,}")
    return "".join(f"; {part}" for part in parts)


def _direction(comparison: Evidence, contrast: Contrast) -> str:
    """What the signs of the changes show, where their mean does not."""
    seen, measure = contrast.differences, contrast.measure
    if seen is None or seen.uneven or measure.statistic or contrast.anytime:
        return ""
    # For a plain rate, the signs are all that the verdict has weighed already.
    is_rate = measure.scale.kind == "pass_fail" and not seen.sample.averaged
    if is_rate or contrast.ignoring_errors or seen.changes.sign_p() >= 1 - comparison.level:
        return ""
    noun = comparison.pairing.units.cluster_noun if seen.sample.clusters else "case"
    more, fewer = ("fell", "rose") if seen.changes.falls > seen.changes.rises else ("rose", "fell")
    return f" Still, clearly more {noun}s {more} than {fewer}."


def _counts(comparison: Evidence, contrast: Contrast) -> str:
    noun = comparison.pairing.units.noun
    if contrast.wins is None or contrast.losses is None:
        return f"{counted(contrast.n, noun)} against {contrast.baseline_n:,}, unpaired"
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
    if contrast.ignoring_raters and contrast.ignoring_raters.sign(1 - comparison.level):
        return " A change in who rates could explain the difference, so the interval allows for it."
    plan = outlook(contrast, 1 - comparison.level)
    if plan is None:
        return ""
    detectable, goal = (_amount(size, unit).lstrip("+") for size in (plan.detectable, plan.goal))
    needed = counted(round(plan.needed, 2 - len(str(plan.needed))), comparison.pairing.units.noun)
    return (
        f" It could have detected a difference of about {detectable}; one of {goal} would take "
        f"about {needed}{'' if contrast.paired else ' on each side'}."
    )


def _amount(value: float, unit: Unit) -> str:
    return quantity(value, unit, signed=True).replace(" pts", " points")


def _end(value: float, unit: Unit) -> str:
    return quantity(value, unit, signed=True).removeprefix("+").removesuffix(" pts")


_MEANINGS = {
    "caught": "share of bad answers that the judge failed",
    "wrongly_failed": "share of good answers that it failed",
    "accuracy": "share of rows with the same answer",
    "kappa": "agreement beyond chance (Cohen)",
    "alpha": "agreement beyond chance (Krippendorff)",
    "human_alpha": "the same, among the people alone",
    "pearson": "correlation of values",
    "spearman": "correlation of ranks",
    "kendall": "correlation of orderings",
}


def slices_card(search: SliceSearch) -> Card:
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
    """What the judge catches and wrongly fails, then each statistic with what it means."""
    table, strata = agreement.df().drop(columns="n"), agreement.strata
    facts = {"rows": agreement.n} | ({"judge errors": agreement.errors} if agreement.errors else {})
    rates = {
        row["statistic"]: "an unknown share"
        if pd.isna(row["value"])
        else f"{quantity(row['value'], 'percent')} ({interval(row['low'], row['high'], 'percent')})"
        for row in table.to_dict("records")
    }
    said = []
    if "caught" in rates:
        said.append(
            f"The judge caught {rates['caught']} of the bad answers, and failed "
            f"{rates['wrongly_failed']} of the good ones."
        )
    notes = []
    if not strata.looks_random:
        notes.append(
            "The labelled rows are no random sample of the judge's verdicts, so each is weighed "
            "by how common its verdict is."
        )
    if count := agreement.used_in_tuning:
        said.append(f"Left out: {counted(count, 'labelled row')} that the judge was tuned on.")
    if count := agreement.not_queued:
        notes.append(f"Left out: {counted(count, 'labelled row')} chosen in another way.")
    if strata.unlabelled and (not strata.looks_random or len(strata.shares) == 2):
        share = quantity(strata.unlabelled, "percent")
        said.append(f"No label checks what the judge said of {share} of the rows. Label some.")
    if not table["statistic"].isin(RATES).all():
        notes.append("Beyond the shares, 1 is perfect agreement and 0 is what chance would give.")
    notes.append(
        "The rows are in .disagreements()"
        + ", and the counts in .confusion" * (agreement.confusion is not None)
        + "."
    )
    return Card(
        f"Agreement of {agreement.judge} with {', '.join(agreement.humans)}",
        table.round(3).assign(meaning=table["statistic"].map(_MEANINGS)),
        facts=facts,
        sentences=said,
        notes=notes,
    )
