"""Giving rows a topic, as a label column, and describing the topics that they have."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from evalkit.analysis import topic_texts
from evalkit.analysis.columns import column_sql, require_name
from evalkit.analysis.row_groups import (
    EXAMPLES,
    Embedded,
    LineWriter,
    Request,
    RowGroup,
    RowGroups,
    shares,
)
from evalkit.analysis.units import independent_unit
from evalkit.core.errors import InputError, warn, whole_number
from evalkit.core.stamps import new_id
from evalkit.evaluators.identity import code_digest
from evalkit.models.caller import LocalCaller
from evalkit.models.embeddings import Embed, Embedder, embedder_for
from evalkit.models.model import Model, as_model
from evalkit.stats.clustering import Centres, find_centres, new_centres
from evalkit.store.encoding import decode_columns
from evalkit.store.filters import Expression, Match
from evalkit.store.label_pooling import HUMAN
from evalkit.store.selection import Selection
from evalkit.store.sql import constant, identifier, literal
from evalkit.store.staging import staging
from evalkit.store.topics import (
    EVALUATOR,
    NEW,
    SavedTopics,
    are_topics,
    claim_name,
    digest,
    rename_in_datasets,
)
from evalkit.store.views import field

SAMPLE = 50_000
_MOST_TOPICS, _FEWEST_IN_NEW_TOPIC = 1000, 5
_ROWS_AT_ONCE = 50_000
_SHOWN_TO_JUDGE, _EXAMPLE_LETTERS, _NAME_LETTERS = 12, 300, 60
_RANDOM_ORDER = "hash(id || '/topics')"
_NAMING = """\
These messages to an AI application were grouped together because they are about the same thing. \
Name that subject in two to five words, in their language, as a heading in a report would. Leave \
out people's names and any numbers. Reply with the name alone."""


def find_topics(
    rows: Selection,
    caller: LocalCaller,
    n: int | None = None,
    of: str = "input",
    embed: Embed = None,
    judge: Model | str | None = None,
    name: str = "topic",
    sample: int | None = SAMPLE,
) -> RowGroups:
    """What `Dataset.topics` does, which describes the arguments."""
    if n is not None and whole_number("n", n) > _MOST_TOPICS:
        raise InputError(
            f"n is the count of topics, up to {_MOST_TOPICS:,}. For rows, see sample=."
        )
    require_name(of)
    name = _free_name(rows.everything(), name)
    rows.store.check_metric_names([name], rows.table)
    if (definitions := rows.definitions().get(name)) and not are_topics(definitions):
        raise InputError(f"There is a metric {name!r} already. Give the topics another name=.")
    writer = None if judge is None else LineWriter(_NAMING, as_model(judge), caller)
    caller.check([writer.model] if writer else [])
    embedder = embedder_for(embed, caller)
    if callable(embed):  # Two functions may have one name, as all lambdas do.
        embedder = replace(embedder, name=f"{embedder.name}#{code_digest(embed)}")
    column = _Column(rows.everything(), name, of, embedder)
    chosen, notes = _sampled(rows, sample), []

    saved = column.saved()
    if saved and embed is None and saved.embed != column.embedder.name:
        raise InputError(
            f"The topics in {name!r} were made with {saved.embed}. Give the same embed= to add "
            f"rows to them. To start afresh, first call ws.{rows.table}.drop_metric({name!r})."
        )
    if saved and (saved.of, saved.embed) == (of, column.embedder.name) and n in (None, saved.n):
        column.extend(saved, chosen)
    elif column.start(chosen, n and int(n)):
        notes += [f"These replace the earlier topics in {name!r}."] * bool(saved)
    if writer:
        column.rename(writer)
    found = describe_topics(rows, name, chosen)
    return replace(found, notes=[*found.notes, *notes])


def _free_name(rows: Selection, name: str) -> str:
    """A name that hides no metadata key from the filters and evaluators that read it."""
    if name in rows.definitions() or not rows.matching({"metadata_key": name}).count():
        return name
    free = _free_name(rows, f"{name}_2")
    warn(f"These rows have a field {name!r} of their own, so the topics are in {free!r}.")
    return free


def topic_columns(rows: Selection) -> list[str]:
    """The metrics of a table that hold topics."""
    return [name for name, definitions in rows.definitions().items() if are_topics(definitions)]


def describe_topics(rows: Selection, name: str, chosen: Selection | None = None) -> RowGroups:
    """The topics that some rows have, with shares from `chosen`, a random sample of them."""
    total, chosen = rows.count(), chosen or rows
    if name not in rows.definitions():
        return RowGroups([], total, ["None of these rows has any text to read."] * bool(total))
    label = field(name, "label")
    having, unit = independent_unit(chosen.with_columns(label))
    found = having.query(f"""select {label}, {unit} from rows where {label} is not null
        order by 1""")
    labels = found[0].combine_chunks().dictionary_encode()
    names, groups = labels.dictionary.to_pylist(), []
    examples = _typical(chosen, name, EXAMPLES) if names else {}
    for place, numbers in shares(labels.indices.to_numpy(), found[1].to_numpy()).items():
        topic = names[place]
        numbers |= {"examples": list(examples.get(topic, {}).values()), "new": is_new(topic)}
        groups.append(RowGroup(topic, rows.narrow(Match(name, topic)), numbers))
    notes = []
    if chosen is not rows:
        notes.append(f"The shares are from a random sample of the {total:,} rows.")
    if (missing := (total if chosen is rows else chosen.count()) - len(found)) > 0:
        notes.append(f"Left out for want of a topic: {missing:,} of the rows.")
    if has_new := any(map(is_new, names)):
        notes.append(f"What is called {NEW!r} fits none of the topics that were found at first.")
    return RowGroups(groups, total, notes, ["new"] * has_new)


def is_new(topic: str) -> bool:
    """Whether a label is that of rows which fitted none of the first topics."""
    return topic == NEW or topic.startswith(f"{NEW}: ")


def _sampled(rows: Selection, sample: int | None) -> Selection:
    """Up to so many rows at random. Most of them are still chosen when more rows have come."""
    if sample is None or rows.count() <= (size := whole_number("sample", sample)):
        return rows
    first = f"select {_RANDOM_ORDER} as place from rows order by place limit {size:d}"
    last = rows.query(f"select max(place) from ({first})")[0][0].as_py()
    return rows.narrow(Expression(f"{_RANDOM_ORDER} <= {last}::ubigint"))


def _texts(rows: Selection, of: str, where: str = "true") -> Iterator[dict[str, str]]:
    """The words of the rows that have any, by id, for some thousands of rows at a time."""
    # A session's `input` is its first turn, which may be no more than a greeting.
    source = "messages" if (rows.table, of) == ("sessions", "input") else of
    is_stored = source in rows.stored.shown and source not in rows.stored.added
    alias = source if is_stored else "text"
    sql = identifier(source) if is_stored else column_sql(rows.everything(), source)
    select = f"select id, {sql} as {alias}, json_fields from rows where {where}"
    texts: dict[str, str] = {}
    for batch in rows.with_columns(source).batches(select, size=1024):
        values = decode_columns(batch, [alias])[alias]
        for row_id, value in zip(batch["id"].to_pylist(), values, strict=True):
            if text := topic_texts.own_words(value, "assistant" if of == "output" else "user"):
                texts[row_id] = text
        if len(texts) >= _ROWS_AT_ONCE:
            yield texts
            texts = {}
    if texts:
        yield texts


def _typical(rows: Selection, name: str, count: int) -> dict[str, dict[str, str]]:
    """For each topic, the ids and texts of the rows nearest its centre, no two worded alike."""
    saved = SavedTopics.load(rows.store, rows.stored_table, name)
    of, template = (saved.of, set(saved.template)) if saved else ("input", set())
    label, reason = field(name, "label"), field(name, "reason")
    # Rows with one text are as near as each other, so one row for each cosine is enough.
    nearest = rows.with_columns(label, reason).query(f"""
        from (select min(id) as id, {label} as topic, {reason} as nearness from rows
            where {label} is not null group by {label}, {reason})
        qualify row_number() over (partition by topic order by nearness desc) <= {2 * count}
        order by nearness desc, id""")
    wanted = rows.everything().narrow(Match("id", nearest["id"].to_pylist()))
    texts = {key: text for part in _texts(wanted, of) for key, text in part.items()}
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for row in nearest.to_pylist():
        text = topic_texts.without_template(texts.get(row["id"], ""), template)
        text, own = topic_texts.clipped(text, _EXAMPLE_LETTERS), found[row["topic"]]
        if text and len(own) < count and text not in own.values():
            own[row["id"]] = text
    return found


@dataclass(frozen=True)
class _Column:
    """One column of topics in a whole table, and how its rows are read."""

    table: Selection
    name: str
    of: str
    embedder: Embedder

    def saved(self) -> SavedTopics | None:
        """The saved topics that any row still has."""
        saved = SavedTopics.load(self.table.store, self.table.stored_table, self.name)
        return saved and saved.only(self._names(saved))

    def start(self, rows: Selection, n: int | None) -> bool:
        """Find topics in place of any earlier ones, and say whether there was text for that."""
        # The topics come from a random part, and the rest are then placed in them.
        first = _sampled(rows, SAMPLE)
        texts = {key: text for part in _texts(first, self.of) for key, text in part.items()}
        if not (texts := dict(sorted(texts.items(), key=lambda item: digest(item[0])))):
            return False
        template = topic_texts.template_of(texts.values())
        seen = self._embedded(texts, template)
        centres = find_centres(seen.vectors, seen.counts, n)
        if n is not None and len(centres.floors) < n:
            warn(f"The texts differ too little for {n:,} topics. There are {len(centres.floors)}.")
        names = _named(seen, centres, "", set())
        saved = SavedTopics(
            evaluator=f"{EVALUATOR}{digest(new_id())}",
            of=self.of,
            embed=self.embedder.name,
            n=n,
            names=list(map(digest, names)),
            judged=[False] * len(names),
            template=template,
            vectors=centres.vectors,
            floors=centres.floors.tolist(),
        )
        self._save(saved)
        # Earlier topics that stayed on other rows would be taken for some of these.
        cleared = [key for key in self._having("true")["id"].to_pylist() if key not in texts]
        self._place(saved, names, texts, seen, cleared)
        for texts in self._without_topic(rows, saved) if first is not rows else ():
            self._place(saved, names, texts, self._embedded(texts, template))
        return True

    def extend(self, saved: SavedTopics, rows: Selection) -> None:
        """Place the rows that have no topic yet, and make topics of those that fit none."""
        in_use = self._names(saved)
        names, has_unplaced = [in_use[key] for key in saved.names], False
        for texts in self._without_topic(rows, saved):
            seen = self._embedded(texts, saved.template)
            if seen.vectors.shape[1] != saved.vectors.shape[1]:
                raise InputError(f"{saved.embed} now gives vectors of another length. Use name=.")
            has_unplaced |= NEW in self._place(saved, names, texts, seen, strict=True)
        if not has_unplaced:
            return
        # With those of earlier calls, so that a subject that trickles in is seen in the end.
        texts = next(_texts(self.table.narrow(Match(self.name, NEW)), self.of))
        seen = self._embedded(texts, saved.template)
        added = new_centres(seen.vectors, seen.counts, _centres(saved), _FEWEST_IN_NEW_TOPIC)
        if not len(added.floors):
            return
        later = _named(seen, added, f"{NEW}: ", set(in_use.values()))
        saved = replace(
            saved,
            names=[*saved.names, *map(digest, later)],
            judged=[*saved.judged, *[False] * len(later)],
            vectors=np.vstack([saved.vectors, added.vectors]),
            floors=[*saved.floors, *added.floors.tolist()],
        )
        self._save(saved)
        self._place(saved, [*names, *later], texts, seen, strict=True)

    def rename(self, writer: LineWriter) -> None:
        """Have a judge name the topics that none has named."""
        if (saved := self.saved()) is None or all(saved.judged):
            return
        in_use, examples = self._names(saved), _typical(self.table, self.name, _SHOWN_TO_JUDGE)
        names = [in_use[key] for key in saved.names]
        asked = [n for n, done in zip(names, saved.judged, strict=True) if examples[n] and not done]
        self.table.store.refuse_read_only()
        lines, failure = writer.write(
            [Request({"messages": list(examples[n].values())}, list(examples[n])) for n in asked]
        )
        if failure:
            warn(f"The judge named only some of the topics. Its last failure: {failure}")
        taken = set(names)
        renamed = {
            old: claim_name(f"{NEW}: " * is_new(old) + line[:_NAME_LETTERS].strip(), taken)
            for old, line in zip(asked, lines, strict=True)
            if line and line != old
        }
        self._relabel(saved, names, renamed)

    def _relabel(self, saved: SavedTopics, names: list[str], renamed: Mapping[str, str]) -> None:
        rows = self._having(f"{field(self.name, 'evaluator')} = {literal(saved.evaluator)}")
        changed = [row for row in rows.to_pylist() if row["label"] in renamed]
        places = [place for place, name in enumerate(names) if name in renamed]
        # Under both names, since this may be cut short between the document and the labels.
        self._save(
            replace(
                saved,
                names=[*saved.names, *(digest(renamed[names[place]]) for place in places)],
                judged=[*saved.judged, *[True] * len(places)],
                vectors=np.vstack([saved.vectors, saved.vectors[places]]),
                floors=[*saved.floors, *(saved.floors[place] for place in places)],
            )
        )
        self._write(saved, [(row["id"], renamed[row["label"]], row["reason"]) for row in changed])
        rename_in_datasets(self.table.store, self.table.stored_table, self.name, renamed)

    def _place(
        self,
        saved: SavedTopics,
        names: Sequence[str],
        texts: Mapping[str, str],
        seen: Embedded,
        cleared: Sequence[str] = (),
        *,
        strict: bool = False,
    ) -> list[str]:
        """Label rows with their nearest topic or, if `strict` and that is far, as new."""
        centres = _centres(saved)
        groups, cosines = centres.nearest(seen.vectors)
        fits = (cosines >= centres.floors[groups]) | (not strict)
        labels = [names[group] if fit else NEW for group, fit in zip(groups, fits, strict=True)]
        reasons = [f"Similarity to the nearest topic: {max(cosine, 0):.4f}" for cosine in cosines]
        placed = (
            (key, labels[at], reasons[at]) for key, at in zip(texts, seen.places, strict=True)
        )
        self._write(saved, [*placed, *((key, None, None) for key in cleared)])
        return labels

    def _write(self, saved: SavedTopics, labels: list[tuple[str, str | None, str | None]]) -> None:
        """Store some rows' topics and reasons, unless a person gave the row its topic."""
        by_people = self._having(f"{field(self.name, 'evaluator')} = {literal(HUMAN)}")
        kept = set(by_people["id"].to_pylist())
        if not (labels := [label for label in labels if label[0] not in kept]):
            return
        columns = dict(zip(("row_id", "label", "reason"), zip(*labels, strict=True), strict=True))
        constants = {"metric": self.name, "kind": "label", "evaluator": saved.evaluator}
        constants["row_table"] = self.table.stored_table
        columns |= {name: (value,) * len(labels) for name, value in constants.items()}
        table = pa.table({name: pa.array(each, pa.string()) for name, each in columns.items()})
        with staging(self.table.store) as stage:
            stage.write("metrics", table)
            stage.publish()

    def _save(self, saved: SavedTopics) -> None:
        saved.save(self.table.store, self.table.stored_table, self.name)

    def _embedded(self, texts: Mapping[str, str], template: Sequence[str]) -> Embedded:
        self.table.store.refuse_read_only()
        skipped = set(template)
        own = {
            text: topic_texts.without_numbers(topic_texts.without_template(text, skipped))
            for text in set(texts.values())
        }
        return Embedded.of({key: own[text] for key, text in texts.items()}, self.embedder)

    def _fields(self) -> list[str]:
        return [field(self.name, part) for part in ("label", "reason", "evaluator")]

    def _having(self, test: str) -> pa.Table:
        label, reason, _ = fields = self._fields()
        return self.table.with_columns(*fields).query(f"""
            select id, {label} as label, {reason} as reason from rows
            where {label} is not null and {test}""")

    def _names(self, saved: SavedTopics) -> dict[str, str]:
        """The names of the topics that rows have, by their digests."""
        label, _, evaluator = fields = self._fields()
        found = self.table.with_columns(*fields).query(f"""select distinct {label} from rows
            where {label} is not null and {evaluator} = {literal(saved.evaluator)}""")
        return {digest(name): name for name in found[0].to_pylist()}

    def _without_topic(self, rows: Selection, saved: SavedTopics) -> Iterator[dict[str, str]]:
        """The rows that have none of these topics, unless a person gave them their label."""
        label, _, evaluator = fields = self._fields()
        known = f"{label} is not null and {evaluator} in {constant([saved.evaluator, HUMAN])}"
        return _texts(rows.with_columns(*fields), self.of, f"({known}) is not true")


def _centres(saved: SavedTopics) -> Centres:
    return Centres(saved.vectors, np.array(saved.floors))


def _named(seen: Embedded, centres: Centres, prefix: str, taken: set[str]) -> list[str]:
    groups, cosines = centres.nearest(seen.vectors)
    members: list[list[str]] = [[] for _ in centres.floors]
    for text, group, fits in zip(
        seen.texts, groups, cosines >= centres.floors[groups], strict=True
    ):
        members[group] += [text] * bool(fits)
    return [claim_name(prefix + words, taken) for words in topic_texts.telling_words(members)]
