"""All that a search has done so far, in memory and on disk.

Its next step depends on nothing else, so it can resume.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalkit.core.metric import Definition
from evalkit.core.values import to_json
from evalkit.optimize import prompt_parts as parts
from evalkit.store.sqlite import Database
from evalkit.store.store import Store

BASELINE = 0


@dataclass(frozen=True)
class Candidate:
    """A prompt, or several, on a model. Candidates are numbered in the order of their proposal.

    Attributes:
        model: The model's label, or None where the target chooses its own.
        parent: The number of the candidate that it was made from.
        rationale: Why it was proposed.
    """

    prompt: parts.Tuned
    model: str | None = None
    parent: int | None = None
    rationale: str | None = None

    @property
    def key(self) -> tuple[str, str | None]:
        """Equal for candidates that would answer alike."""
        return parts.version(self.prompt), self.model

    def changes_from(self, other: "Candidate") -> dict[str, tuple[str, str]]:
        """The old and new text of each part that differs."""
        return parts.changed_parts(*(parts.contents(c.prompt, c.model) for c in (other, self)))


@dataclass(frozen=True)
class Proposal:
    """One request for a candidate.

    Attributes:
        source: What was asked.
        parent: The candidate that it was asked to improve.
        runs: The runs so far, and `dollars` the spending.
        candidate: The candidate that came of it, if it was new and allowed.
        fault: Why there was none.
    """

    source: str
    parent: int
    runs: int
    dollars: float
    candidate: Candidate | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Trial:
    """One candidate's run on one case.

    Attributes:
        values: The metrics that have a value, with `cost` and `duration_ms`.
        failed: The metrics that have an error instead.
        error: What went wrong with the answer or with an evaluator.
        dollars: What it takes to run, judges included, when nothing is cached.
        details: The answer and the evaluators' reasons. Only training cases have them.
    """

    candidate: int
    scenario: str
    values: Mapping[str, float]
    failed: tuple[str, ...] = ()
    error: str | None = None
    dollars: float = 0.0
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """Runs that are about to start, as pairs of candidate and scenario."""

    runs: list[tuple[int, str]]


@dataclass(frozen=True)
class ControlRuns:
    """Runs that served only to tell an outage from a candidate's own errors."""

    runs: int


@dataclass(frozen=True)
class NewLeader:
    """A candidate became the best so far, after so many runs and dollars."""

    candidate: int
    runs: int
    dollars: float


@dataclass(frozen=True)
class SearchEnd:
    """The leader has won, and the test may start."""

    reason: str


SearchEntry = Proposal | Trial | Batch | ControlRuns | NewLeader | SearchEnd | Definition
# By the names under which journals hold them.
_KINDS: dict[str, type] = {
    **{kind.__name__: kind for kind in (Proposal, Trial, Batch, Definition)},
    **{"Probe": ControlRuns, "Lead": NewLeader, "Closing": SearchEnd},
}


class SearchState:
    """The entries of a search, added up.

    Attributes:
        trials: For each candidate, its trials by scenario.
        history: Every trial, in order.
        runs: The cases run, which is what `max_calls` limits.
        listeners: Each is told of every new entry.
    """

    def __init__(self, baseline: Candidate) -> None:
        self.candidates = [baseline]
        self.known = {baseline.key}
        self.proposals: list[Proposal] = []
        self.trials: list[dict[str, Trial]] = [{}]
        self.history: list[Trial] = []
        self.definitions: dict[str, Definition] = {}
        self.leads = [NewLeader(BASELINE, 0, 0.0)]
        self.last_batch = Batch([])
        self.end: SearchEnd | None = None
        self.runs = 0
        self.listeners: list[Callable[[SearchEntry], None]] = []

    @property
    def leader(self) -> int:
        """The number of the best candidate so far."""
        return self.leads[-1].candidate

    def add(self, entry: SearchEntry) -> None:
        """Count an entry, and pass it on."""
        match entry:
            case Trial():
                self.trials[entry.candidate][entry.scenario] = entry
                self.history.append(entry)
                self.runs += 1
            case Proposal():
                self.proposals.append(entry)
                if entry.candidate is not None:
                    self.trials.append({})
                    self.candidates.append(entry.candidate)
                    self.known.add(entry.candidate.key)
            case Batch():
                self.last_batch = entry
            case ControlRuns():
                self.runs += entry.runs
            case NewLeader():
                self.leads.append(entry)
            case SearchEnd():
                self.end = entry
            case Definition():
                self.definitions[entry.metric] = entry
        for listener in self.listeners:
            listener(entry)


def dump(entry: SearchEntry) -> dict[str, Any]:
    """An entry as a dict, for JSON."""
    fields = dict(vars(entry))
    if isinstance(entry, Proposal) and entry.candidate is not None:
        prompt = parts.dump_prompts(entry.candidate.prompt)
        fields["candidate"] = vars(entry.candidate) | {"prompt": prompt}
    return {"entry": next(name for name, kind in _KINDS.items() if kind is type(entry)), **fields}


def load(dumped: Mapping[str, Any]) -> SearchEntry:
    """The entry that `dump` described."""
    fields = dict(dumped)
    kind = _KINDS[fields.pop("entry")]
    if kind is Proposal and (candidate := fields["candidate"]):
        prompt = parts.load_prompts(candidate["prompt"])
        fields["candidate"] = Candidate(**candidate | {"prompt": prompt})
    entry: SearchEntry = kind(**fields)
    return entry


# A search's entries on disk, so that a search survives its process


class Journal:
    """The entries of one unfinished optimization, in a file beside the response cache."""

    def __init__(self, store: Store, job: str) -> None:
        path = store.state_dir / f"optimization-{job}.sqlite"
        self._database = Database(path, "create table if not exists entries (entry)", store.lock)

    def entries(self) -> list[SearchEntry]:
        """All that has been written, in order."""
        with self._database.connection() as db:
            rows = db.execute("select entry from entries order by rowid").fetchall()
        return [load(json.loads(text)) for (text,) in rows]

    def write(self, entry: SearchEntry) -> None:
        """Add an entry, durably."""
        with self._database.connection() as db:
            db.execute("insert into entries values (?)", [to_json(dump(entry))])

    def close(self) -> None:
        """Let go of the file."""
        self._database.close()

    def remove(self) -> None:
        """Delete the file, and what a killed process left beside it."""
        self.close()
        path = self._database.path
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()
