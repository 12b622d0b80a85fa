"""Whatever was done with a text, a deletion leaves no byte of it, and takes nobody else's rows.

EVALKIT_SEEDS=200 tries more histories.
"""

import contextlib
import json
import os
import random
import shutil

import pytest
from openai import OpenAI

import evalkit as ek
from evalkit.store import aligned
from tests.support.leaks import combine, holders
from tests.support.openai_server import OpenAIServer
from tests.support.rows import ids

SEEDS = int(os.environ.get("EVALKIT_SEEDS", 12 if os.environ.get("CI") else 2))
MARKER = 'Zoë "SECRET"\nO\'Neil\\'
TEXTS = {"hers": f"I am {MARKER}.", "his": "I am Bob.", "theirs": "We are many."}


@pytest.fixture(scope="module")
def server():
    def reply(request):
        return {"reason": request.text, "score": "A" if "tie" in request.system.split('"') else 5}

    with OpenAIServer(reply) as running:
        yield running


def echo(input):
    return ek.Metric(True, reason=str(input))


def copied(input):
    return str(input)


class History:
    """Things that users do, each of which may spread the marker."""

    def __init__(self, folder, server, rng):
        self.folder, self.rng, self.model = folder, rng, server.model("gpt-4o-mini")
        self.sdk = OpenAI(base_url=server.url, api_key="none")
        self.ws = ek.open(folder / "evals")

    def name(self):
        return f"name-{self.rng.getrandbits(32)}"

    def rows(self):
        return self.rng.choice([self.ws.logs, self.ws.results, self.ws.history])

    def cases(self):
        names = self.rng.sample(list(TEXTS), self.rng.randint(2, 3))
        return [{"scenario": name, "input": TEXTS[name]} for name in names]

    def execution(self):
        return self.ws.execution(self.rng.choice("ab"), [echo, ek.Relevance()], judge=self.model)

    def run(self):
        self.execution().run(self.cases(), models=[self.model])

    def interrupt(self):
        client = self.ws.client(self.sdk)

        def app(input):
            asked = [{"role": "user", "content": f"{self.name()}: {input}"}]
            client.chat.completions.create(model="m", messages=asked)
            if MARKER in input:
                raise KeyboardInterrupt
            return input

        with contextlib.suppress(KeyboardInterrupt):
            self.execution().run(self.cases(), target=app)

    def log(self):
        for text in TEXTS.values():
            messages = [{"role": "system", "content": "Hi."}, {"role": "user", "content": text}]
            self.ws.client(self.sdk).chat.completions.create(model="m", messages=messages)

    def import_logs(self):
        name, own_ids = self.name(), self.rng.random() < 0.5
        rows = [
            {"input": json.dumps([{"role": "user", "content": text}]), "output": name}
            | ({"id": f"{name} {text}"} if own_ids else {})
            for text in TEXTS.values()
        ]
        self.ws.import_logs(rows)

    def import_results(self):
        rows = [case | {"output": self.name(), "tone": case["input"]} for case in self.cases()]
        self.ws.import_results(rows, metrics=["tone"])

    def replay(self):
        if len(logs := self.ws.logs.where(result_id=None)):
            self.ws.execution("replay").run(logs.to_cases(), models=[self.model])

    def evaluate(self):
        self.rows().evaluate([echo, ek.Relevance()], judge=self.model)

    def label(self):
        for row in self.rows().df(["id", "input"]).head(3).itertuples():
            self.ws.label(row.id, "human", True, reason=str(row.input))

    def feedback(self):
        self.ws.feedback(ids(self.rows()), 1)

    def rank(self):
        prompts = [ek.Prompt(name, user=name + " {input}") for name in ("one", "two")]
        run = self.ws.execution("ranked").run(self.cases(), models=[self.model], prompts=prompts)
        run.rank(judge=self.model)

    def freeze(self):
        if len(rows := self.rows()):
            frozen = self.ws.evaluation(self.name(), {"all": rows}, [copied])
            frozen.datasets["all"].save(self.name())

    def save(self):
        rows = self.rows()
        self.rng.choice([rows.sample(5), rows.where(input=ek.contains(MARKER))]).save(self.name())

    def clean(self):
        self.ws.clean(replaced=True, keep_executions=self.rng.choice([None, 1]))

    def elsewhere(self):
        """Work in a copy, which then comes back by a merge or by its files."""
        ours, self.ws = self.ws, self.copy()
        self.rng.choice([self.run, self.import_logs, self.label, self.freeze])()
        theirs, self.ws = self.ws, ours
        self.bring_in(theirs)

    def copy(self):
        self.ws.flush()
        without_state = shutil.ignore_patterns(".state")
        return ek.open(
            shutil.copytree(self.ws.path, self.folder / self.name(), ignore=without_state)
        )

    def bring_in(self, other):
        self.ws.merge(other) if self.rng.random() < 0.5 else combine(other, self.ws)


STEPS = [
    *("run", "run", "interrupt", "log", "import_logs", "import_results", "replay", "evaluate"),
    *("label", "feedback", "rank", "freeze", "save", "clean", "elsewhere"),
]
NOT_OF_CASES = ("log", "import_logs", "save", "elsewhere")


def rows_of_others(ws):
    """Replaced results may go with the run that replaced them, so only current ones count."""
    frames = (rows.df(["id", "input"]) for rows in (ws.results, ws.logs.where(result_id=None)))
    return {row.id for f in frames for row in f.itertuples() if "SECRET" not in str(row.input)}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_deleted_text_is_gone_or_listed(tmp_path, server, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(aligned, "LEAST_VALUES", rng.choice([1, 10**6]))
    history = History(tmp_path, server, rng)
    # By its name, a case is deleted with no help from the text. Logs belong to no case.
    by_case = seed % 2
    usable = [step for step in STEPS if not (by_case and step in NOT_OF_CASES)]
    ws, steps = history.ws, [rng.choice(usable[:4]), *rng.choices(usable, k=6)]
    for step in steps:
        getattr(history, step)()
    others, backup = rows_of_others(ws), history.copy()

    if by_case:
        removed = rng.choice([ws.results, ws.history]).where(scenario="hers").delete()
    else:
        removed = history.rows().where(input=ek.contains(MARKER)).delete()
    assert removed.copies or not holders(ws), steps
    assert (removed.delete_copies().copies, holders(ws)) == ([], set()), steps
    assert rows_of_others(ws) >= others, steps
    ws.check()

    left = [ids(rows) for rows in (ws.logs, ws.history, ws.evaluator_logs)]
    history.bring_in(backup)
    assert [ids(rows) for rows in (ws.logs, ws.history, ws.evaluator_logs)] == left, steps
    assert holders(ws) <= {"datasets", "evaluations"}, steps
    ws.check()
