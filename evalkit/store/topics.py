"""Saved topics, and taking the words of deleted rows out of their names.

A topic's name is made of users' words, so it is kept in one place only: as the label of its rows.
The document has a digest of it, and vectors. A topic whose rows are all gone is forgotten.
"""

import base64
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from evalkit.core.metric import Definition
from evalkit.store import deletion, schema
from evalkit.store.deletion_plan import Deletion, is_marked
from evalkit.store.selection import Selection
from evalkit.store.sql import constant, literal
from evalkit.store.store import Store
from evalkit.store.views import field, mentions

KIND = "topics"
EVALUATOR = "topics@"  # What follows tells one set of topics from another.
NEW = "new"  # The label of what fits no topic, and the start of the names of later ones.
WORD = re.compile(r"[^\W_]+")
_ARE_TOPICS = f"starts_with(evaluator, '{EVALUATOR}')"
_QUOTED = ("input", "output", "expected", "context", "messages", "metadata", "error")


def are_topics(definitions: Iterable[Definition]) -> bool:
    """Whether a metric was made by `topics`."""
    return any((each.evaluator or "").startswith(EVALUATOR) for each in definitions)


def digest(name: str) -> str:
    """What stands for a topic's name in the document."""
    return hashlib.sha256(name.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class SavedTopics:
    """What places a later row in a topic.

    Attributes:
        evaluator: Its text in `metrics.evaluator`.
        of: The column that was read.
        embed: The name of the embedding model.
        n: The count of topics that was asked for, if one was.
        names: The digest of each topic's name.
        judged: Whether a judge gave that name.
        template: The digests of the sentences that nearly every text had, and that are skipped.
        vectors: Each topic's centre.
        floors: The least cosine with it at which a text belongs.
    """

    evaluator: str
    of: str
    embed: str
    n: int | None
    names: list[str]
    judged: list[bool]
    template: list[str]
    vectors: NDArray[np.float32]
    floors: list[float]

    @classmethod
    def load(cls, store: Store, table: str, metric: str) -> "SavedTopics | None":
        """The topics behind a column of a stored table, if it has any."""
        if (saved := store.documents.get(KIND, f"{table}.{metric}")) is None:
            return None
        vectors = np.frombuffer(base64.b64decode(saved["vectors"]), "<f4")
        saved["vectors"] = vectors.reshape(len(saved["names"]), -1)
        return cls(**saved)

    def only(self, digests: Collection[str]) -> "SavedTopics | None":
        """Those of the topics whose names have some digests, if any do."""
        if not (kept := [place for place, name in enumerate(self.names) if name in digests]):
            return None
        return replace(
            self,
            names=[self.names[place] for place in kept],
            judged=[self.judged[place] for place in kept],
            vectors=self.vectors[kept],
            floors=[self.floors[place] for place in kept],
        )

    def save(self, store: Store, table: str, metric: str) -> None:
        """Keep these as the topics behind a column."""
        vectors = base64.b64encode(self.vectors.astype("<f4").tobytes()).decode()
        store.documents.put(KIND, f"{table}.{metric}", vars(self) | {"vectors": vectors})


def forget_unused(store: Store) -> None:
    """Remove the topics that no row has any more, since a small one's vector tells of its text."""
    for key in store.documents.all(KIND):
        table, _, metric = key.partition(".")
        rows = Selection(store, table).everything().with_columns(label := field(metric, "label"))
        names = rows.query(f"select distinct {label} from rows")[0].drop_null().to_pylist()
        saved = SavedTopics.load(store, table, metric)
        if not (saved and (kept := saved.only(set(map(digest, names))))):
            store.documents.delete(KIND, key)
        elif kept.names != saved.names:
            kept.save(store, table, metric)


def words_of_deleted(plan: Deletion) -> set[str]:
    """The words in topics' names that the marked rows have, and no row that stays."""
    if not _columns(plan):
        return set()
    words = {word.lower() for name in _names(plan, True) for word in WORD.findall(name)} - {NEW}
    theirs: set[str] = set()
    for table in schema.with_ids():
        marked = f"(from {plan.now.stored(table)} where {is_marked(table)})"
        theirs |= _found(plan, table, marked, words - theirs)
    for table in ("logs", "results", "steps"):  # A judge's call only quotes those.
        theirs -= _found(plan, table, plan.staying(table), theirs)
    return theirs


def names_of_deleted(plan: Deletion) -> set[str]:
    """The names of the topics that only the marked rows have."""
    return {*_names(plan, False)} - {*_names(plan, True), NEW} if _columns(plan) else set()


def remove_words(store: Store, words: Collection[str]) -> None:
    """Rename the topics that have some words, in all that their rows have ever been labelled."""
    with deletion.planning(store) as plan:
        taken, renamed = set(_names(plan, False)), {}
        for name in sorted(taken):
            if (rest := WORD.sub(lambda m: "" if m[0].lower() in words else m[0], name)) != name:
                rest = " ".join(re.sub(r"\s*,[\s,]*", ", ", rest).replace(":,", ":").split())
                renamed[name] = claim_name(rest.strip(" ,:") or "topic", taken)
        if not renamed:
            return
        for table, metric in _columns(plan):
            rename_in_datasets(store, table, metric, renamed)
        old, new = constant(list(renamed)), constant(list(renamed.values()))
        named = f"from {plan.now.stored('metrics')} where {_ARE_TOPICS} and label in {old}"
        plan.add_exactly("metrics", named)
        # A moment later, so that the tombstones of the old labels do not cover the new ones.
        plan.write(
            "metrics",
            f"""select * replace (created_at + to_microseconds(1) as created_at,
                {new}[list_position({old}, label)] as label) {named}""",
        )
        deletion.carry_out(store, plan)
    digests = {digest(before): digest(after) for before, after in renamed.items()}
    for key, saved in store.documents.all(KIND).items():
        names = [digests.get(name, name) for name in saved["names"]]
        store.documents.put(KIND, key, saved | {"names": names})
    with store.writing():
        store.scrub()


def rename_in_datasets(store: Store, table: str, metric: str, renamed: Mapping[str, str]) -> None:
    """Have the saved datasets that filter by a column's topics follow them to their new names."""
    quoted = {literal(old): literal(new) for old, new in renamed.items()}

    def values(wanted: Any) -> Any:
        if isinstance(wanted, dict):
            return {operator: values(operands) for operator, operands in wanted.items()}
        return (
            list(map(values, wanted)) if isinstance(wanted, list) else renamed.get(wanted, wanted)
        )

    def follow(condition: dict[str, Any]) -> dict[str, Any]:
        if condition.get("column") == metric:
            return condition | {"wanted": values(condition["wanted"])}
        if mentions(sql := condition.get("sql", ""), metric):
            return {"sql": re.sub("'(?:[^']|'')*'", lambda text: quoted.get(text[0], text[0]), sql)}
        return condition

    for name, saved in store.documents.all("datasets").items():
        conditions = list(map(follow, saved["conditions"]))
        if schema.SOURCES[saved["table"]] == table and conditions != saved["conditions"]:
            store.documents.put("datasets", name, saved | {"conditions": conditions})


def claim_name(name: str, taken: set[str]) -> str:
    """A name, with a number after it if it is taken. It is then taken too."""
    free, count = name, 1
    while free in taken or free == NEW:
        free = f"{name} ({(count := count + 1)})"
    taken.add(free)
    return free


def _columns(plan: Deletion) -> list[tuple[str, str]]:
    """The table and the name of each column of topics."""
    return [
        (table, name)
        for table, metrics in plan.now.catalog.items()
        for name, metric in metrics.items()
        if are_topics(metric.definitions)
    ]


def _names(plan: Deletion, staying: bool) -> list[str]:
    metrics = plan.staying("metrics") if staying else plan.now.stored("metrics")
    sql = f"select distinct label from {metrics} where {_ARE_TOPICS} and label is not null"
    return [name for (name,) in plan.now.db.execute(sql).fetchall()]


def _found(plan: Deletion, table: str, rows: str, words: set[str]) -> set[str]:
    """Those of some words that any of some rows has. It reads no further than it must."""
    if not (pending := set(words)):
        return pending
    texts = ", ".join(name for name in _QUOTED if name in schema.TABLES[table].columns)
    # In JSON, the n of an escaped line break would run into the word after it.
    text = f"replace(lower(concat_ws(' ', {texts})), {literal(chr(92) + 'n')}, ' ')"
    for batch in plan.now.db.sql(f"select {text} from {rows}").to_arrow_reader(2048):
        having = batch[0].filter(pc.match_substring_regex(batch[0], "|".join(pending)))
        for one in having.to_pylist():
            pending.difference_update(WORD.findall(one))
            if not pending:
                return words
    return words - pending
