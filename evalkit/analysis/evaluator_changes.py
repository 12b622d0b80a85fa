"""Noticing, from the scores themselves, that an evaluator changed between two sides.

An evaluator's digest cannot see into a file or a service. But where both sides gave the same
answer to the same case, and all else that it reads is equal, any difference in score is its own.
"""

from collections.abc import Iterable, Iterator, Sequence

from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.evaluator_records import inputs_read, scoring_again
from evalkit.analysis.pairing import Pairing, change_sql
from evalkit.core.errors import InputError
from evalkit.stats.estimate import ALPHA
from evalkit.store.sql import identifier, literal

_ANSWER = ("output", "tool_calls", "retrieved")
# Evaluators see no thoughts, so answers that differ only in those are the same.
_OUTPUT = r"if('</think>' in output, regexp_replace(output, '(?s)^.*</think>\s*', ''), output)"
# A judge's noise leans this far one way in about 1 comparison of 1,000.
_STANDARD_ERRORS = 3.3


def require_consistent(pairing: Pairing, contrasts: Sequence[Contrast]) -> list[str]:
    """A note for each metric on which equal answers got different scores.

    Raises:
        InputError: If those differences lean one way, or would decide a verdict.
    """
    notes = []
    for contrast, rises, falls in _changes_on_equal_answers(pairing, contrasts):
        name, measure = contrast.measure.name, contrast.measure
        seen = (
            f"{name!r} gave different scores to equal answers in {rises + falls:,} "
            f"case{'s' * (rises + falls > 1)} of {pairing.sides[0].label} and {contrast.side.label}"
        )
        net = ((contrast.wins or 0) - (contrast.losses or 0)) * (
            1 if measure.higher_is_better else -1
        )
        lead = contrast.estimate.sign(ALPHA)
        decides = lead * (rises - falls) >= max(lead * net / 2, 0) and lead != 0
        if decides or abs(rises - falls) > _STANDARD_ERRORS * (rises + falls) ** 0.5:
            raise InputError(
                f"{seen}, so the difference would be the evaluator's. Something that it reads has "
                "changed, such as a file or a service. If that is your application's doing, return "
                "it in ek.Output(metadata=...) and have the evaluator ask for it. Otherwise choose "
                "other metrics=, or score both sides again:\n"
                f"{scoring_again(pairing.rows, name, only_outdated=False)}"
            )
        notes.append(
            f"{seen}. Either it is not repeatable, or something that it reads has changed."
        )
    return notes


def _changes_on_equal_answers(
    pairing: Pairing, contrasts: Sequence[Contrast]
) -> Iterator[tuple[Contrast, int, int]]:
    """For each contrast that has any: the cases with equal answers whose score rose, and fell."""
    changed = [each for each in contrasts if each.measure.expected and (each.wins or each.losses)]
    inputs = {name: inputs_read(pairing.rows, name) for name in {c.measure.name for c in changed}}
    # One that reads nothing of the answer is there to look at the world, which may well differ.
    changed = [each for each in changed if inputs[each.measure.name] & {*_ANSWER, "messages"}]
    measures = list(dict.fromkeys(each.measure for each in changed))
    if not measures:
        return
    values, aggregates, counts = {}, {}, []
    digests: dict[str, str] = {}  # Most evaluators read the same, and the texts may be long.
    for i, measure in enumerate(measures):
        read = digests.setdefault(
            _digest_sql(pairing, inputs[measure.name]), f"read_{len(digests)}"
        )
        values[f"value_{i}"] = measure.value
        change = change_sql(f"avg(if(old, value_{i}, null))", f"avg(if(not old, value_{i}, null))")
        aggregates[f"change_{i}"] = f"if(min({read}) = max({read}), {change}, null)"
        counts.append(f"[count_if(change_{i} > 0), count_if(change_{i} < 0)]::bigint[]")
    cases = pairing.select(values | {name: sql for sql, name in digests.items()}, aggregates)
    query = f"select candidate, [{', '.join(counts)}] as counts from ({cases}) group by 1"
    read_by_any = {*_ANSWER, *(name for names in inputs.values() for name in names)}
    rows = pairing.rows_for(*measures).with_columns(*read_by_any)
    found = {
        row["candidate"]: row["counts"] for row in rows.query(query, pairing.params).to_pylist()
    }
    for contrast in changed:
        number = next(i for i, side in enumerate(pairing.sides) if side is contrast.side)
        rises, falls = (n or 0 for n in found[number][measures.index(contrast.measure)])
        if rises or falls:
            yield contrast, rises, falls


def _digest_sql(pairing: Pairing, inputs: Iterable[str]) -> str:
    """SQL for a digest of a result's answer, and of these columns or keys of its metadata."""
    columns = pairing.rows.columns()

    def sql(name: str) -> str:
        if name in columns:
            return _OUTPUT if name == "output" else identifier(name)
        pointer = "/" + name.replace("~", "~0").replace("/", "~1")
        return f"json_extract(metadata, {literal(pointer)})"

    # An answer that was not kept, as in an export of scores alone, equals no other.
    is_unknown = " and ".join(f"{name} is null" for name in _ANSWER)
    return f"if({is_unknown}, hash(id), hash({', '.join(map(sql, sorted({*_ANSWER, *inputs})))}))"
