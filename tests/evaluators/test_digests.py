"""The digests in `metrics.evaluator`, which pair users' stored scores with their new ones.

`RELEASED` holds what version 0.1.0 stores. A digest may change only when its evaluator comes to
mean something else, and then its new value goes into `REVISED`.
"""

import runpy

import evalkit as ek

USERS = """
import dataclasses, enum, functools, json, re, statistics, types
from difflib import SequenceMatcher
import numpy as np
import pydantic
import evalkit as ek

LIMIT = 200
BANNED = {"sorry", "alas"}
WORD = re.compile(r"\\w+")
seen = []

class Tone(enum.Enum):
    WARM = "warm"

class Reply(pydantic.BaseModel):
    text: str

@dataclasses.dataclass(frozen=True)
class Bounds:
    low: int
    high: int

class Rules:
    margin = 5
    def __init__(self):
        self.limit, self.unread, self.calls = 200, "a", 0
    def count(self):
        self.calls += 1

rules, style, bounds = Rules(), types.SimpleNamespace(end="."), Bounds(1, 9)
polite = ek.Rubric("It is polite.")

def words(text):
    return WORD.findall(text)

def constants(output: str, slack=0) -> bool:
    seen.append(output)
    return len(words(output)) < LIMIT + slack and not BANNED & set(words(output))

def libraries(output, expected) -> float:
    ratio = SequenceMatcher(None, output, json.dumps(expected)).ratio()
    return statistics.mean([np.clip(ratio, 0, 1)])

def objects(output) -> bool:
    rules.count()
    fits = bounds.low < len(output) < rules.limit + rules.margin
    return fits and output.endswith(style.end) and Tone.WARM.value in output

def typed(output) -> bool:
    return bool(Reply.model_validate_json(output))

async def judged(output, judge):
    return await judge.score("It is kind.", answer=output)

async def wrapping(output, judge):
    return await polite(judge, output=output)

def under(limit):
    return lambda output: len(output) < limit

@dataclasses.dataclass
class AtLeast(ek.Evaluator):
    least: int
    def __call__(self, output) -> bool:
        return self.size(output) >= self.least
    def size(self, text):
        return len(text)

class Counting:
    def __init__(self, limit):
        self.limit, self.calls = limit, 0
    def __call__(self, output) -> bool:
        self.calls += 1
        return len(output) < self.limit

class Brevity(ek.Coherence):
    criteria = "Grade how brief the output is."

EVALUATORS = [
    constants, libraries, objects, typed, judged, wrapping, AtLeast(3), Counting(4), Brevity(),
    ek.evaluator(under(5), name="closure"),
    ek.evaluator(functools.partial(constants, slack=2), name="partial"),
    ek.evaluator(libraries, name="options", scale=(0, 1), threshold=0.5, higher_is_better=False),
    ek.JsonSchema(Reply, name="model_schema"),
]
"""
ARGUMENTS = {
    "Classify": [["yes", "no"]],
    "JsonSchema": [{"type": "integer"}],
    "MaxCost": [0.01],
    "MaxDuration": [500],
    "MaxLength": [200],
    "Regex": [r"\d+"],
    "Rubric": ["It is polite."],
    "SemanticSimilarity": [ek.Model("embedder", api_key="none")],
    "Sql": ["sql", "length(output) < 9"],
}

RELEASED = {
    "at_least(least=3)": "5fa814625fab",
    "bleu()": "4f2946fbd5f2",
    "brevity(judge=judge)": "7ef1be56ed02",
    "chrf()": "46fc8b881474",
    "classify(labels=['yes', 'no'], judge=judge)": "51594c095367",
    "closure()": "dbace9a6ff38",
    "code_vulnerability(judge=judge)": "4eb79081c308",
    "coherence(judge=judge)": "249c2d449dc5",
    "completeness(judge=judge)": "19873b35ae1f",
    "constants()": "b4d1884dcea2",
    "contains()": "2487afeb373c",
    "content_harm(judge=judge)": "b494415034a4",
    "counting()": "2b467aa079ba",
    "edit_similarity()": "d8dbd873d2ce",
    "equivalence(judge=judge)": "7bc1453d2c70",
    "exact_match()": "3df30ca6496f",
    "f1()": "0ccc3a07c6bd",
    "fluency(judge=judge)": "f4decbdf977f",
    "gleu()": "2e0ddaeff0b6",
    "goal_completion(judge=judge)": "59fc5ee43507",
    "groundedness(judge=judge)": "ca4ddf8a6585",
    "in_words(limit=20, unit='words')": "080929d393bf",
    "indirect_attack(judge=judge)": "7fba90d58682",
    "intent_resolution(judge=judge)": "816cd52f90ea",
    "json_match()": "4d7ae8fd4dbc",
    "json_schema(schema={'type': 'integer'})": "0a0cab3f978a",
    "judged(judge=judge)": "48ad48915c38",
    "libraries()": "bd6699ba7bf3",
    "max_cost(limit=0.01)": "7bad2787d01d",
    "max_duration(limit=500)": "7c70d7a1ff84",
    "max_length(limit=200)": "dba018991923",
    "model_schema(schema={'properties': {'text': {'title': 'Text…)": "8b49fc4a98bf",
    "mrr()": "ce43531210f1",
    "ndcg()": "646a4b4f73a3",
    "numeric_match()": "c632ded0b49c",
    "objects()": "0df192880049",
    "options(scale=[0, 1], threshold=0.5, higher_is_better=False)": "b77ae8d5a545",
    "pairwise(judge=judge)": "53132fbf49b9",
    "partial()": "aaa0a3b80ef3",
    "precision()": "20394a87739b",
    "protected_material(judge=judge)": "d060a199e3d0",
    "recall()": "6e8da2fb0d62",
    "regex(pattern='\\\\d+')": "9a54612acccf",
    "relevance(judge=judge)": "308de9922017",
    "retrieval(judge=judge)": "9a2554b26eb6",
    "rouge()": "07d658630411",
    "rubric(threshold=4, criteria='It is polite.', judge=judge)": "fc422ba8783f",
    "semantic_similarity(judge=embedder)": "8f9cd5b96e6a",
    "sql(expression='length(output) < 9')": "f616d1f92ba1",
    "task_adherence(judge=judge)": "2cafeff0b56e",
    "tool_call_accuracy(judge=judge)": "4834ccc304fb",
    "tool_calls_match()": "b3833500b8b6",
    "truth(judge=judge)": "279bb1bc5c06",
    "typed()": "232a9633fc9b",
    "ungrounded_attributes(judge=judge)": "647964f588ca",
    "valid_json()": "87fa290d0a0e",
    "with_settings(ignore_case=True, extract=['A: (\\\\w)', 32])": "7be3a9f6301c",
    "wrapping(judge=judge)": "b6a3610cf10f",
}
REVISED = {
    "bleu()": "29f1b860d3fc",
    "chrf()": "c58903efad94",
    "contains()": "e5e8f04ff401",
    "edit_similarity()": "98f0083b72b4",
    "exact_match()": "07848b9fc7e5",
    "f1()": "035e38987f92",
    "gleu()": "f2b5968afd37",
    "json_match()": "d2f18914b390",
    "mrr()": "5fc52287fcb0",
    "ndcg()": "3c7ea5b8702d",
    "numeric_match()": "b93cc0285105",
    "precision()": "9aa0754a6d6f",
    "recall()": "754f0234ea0e",
    "regex(pattern='\\\\d+')": "267a39be7179",
    "rouge()": "dec37e54c4dc",
    "tool_calls_match()": "e4ea3339af36",
    "with_settings(ignore_case=True, extract=['A: (\\\\w)', 32])": "986184d1e8f4",
}


def stored_identities(folder):
    """Each evaluator's identity, as stored for a failed call, which no evaluator is shown."""
    (folder / "checks.py").write_text(USERS)
    others = ("evaluator", "Evaluator", "MathMatch")  # The last needs an extra.
    classes = [getattr(ek, name) for name in ek.evaluators.__all__ if name not in others]
    evaluators = [
        *(cls(*ARGUMENTS.get(cls.__name__, ())) for cls in classes),
        ek.ExactMatch(name="with_settings", ignore_case=True, extract=r"A: (\w)"),
        ek.MaxLength(20, name="in_words", unit="words"),
        *runpy.run_path(str(folder / "checks.py"))["EVALUATORS"],
    ]
    ws = ek.open(folder / "evals")
    ws.import_results([{"scenario": "a", "input": "q", "error": "Timed out."}])
    ws.results.evaluate(evaluators, judge=ek.Model("judge", api_key="none"))
    identities = ws.sql("select distinct evaluator from metrics order by 1")["evaluator"]
    return dict(identity.rsplit("#", 1) for identity in identities)


def test_digests_change_only_with_what_an_evaluator_means(tmp_path):
    assert stored_identities(tmp_path) == RELEASED | REVISED
    assert not RELEASED.items() & REVISED.items()
