"""The cards of a search for slices and of a judge's agreement with people."""

from evalkit.analysis.agreement import Agreement
from evalkit.analysis.slices import SMALLEST, Search
from evalkit.display.formats import counted, quantity, units_of
from evalkit.display.tables import Card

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


def agreement_card(agreement: Agreement) -> Card:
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
