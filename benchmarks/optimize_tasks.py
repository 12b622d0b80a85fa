"""Generated tasks for benchmarks/optimize.py, on which every prompt's true score is known.

A prompt is a list of rules, each of which adds its effect to the chance of passing a case. A
prompt always does the same on the same case, as a model does at temperature 0.
"""

import random
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

CASES = 600
BASE = 0.45
TOPICS = 15


@dataclass(frozen=True)
class Task:
    """A kind of problem.

    Attributes:
        effects: Of the rules that the proposer adds or removes at random. With none, every
            proposal is a new rule, whose effect is drawn from `novel` (mean, sd).
        difficulty: The share of a case's luck that is the same under every prompt.
        topical: Each helpful rule mends the cases of one topic, and half of the time the
            proposer finds it by reading a failure.
        removes: Whether the proposer takes out a rule that it picks and finds there.
    """

    effects: tuple[float, ...] = ()
    novel: tuple[float, float] = (0.0, 0.0)
    difficulty: float = 0.0
    topical: bool = False
    removes: bool = True


SIX_HELP = (0.06,) * 6 + (-0.06,) * 6 + (0.0,) * 8
TASKS = {
    "equal": Task(),
    "few-edits": Task((0.12, 0.10, 0.08, 0.06) + (-0.06,) * 4 + (0.0,) * 4),
    "small-gains": Task((0.015,) * 24 + (-0.015,) * 12, difficulty=0.5),
    "unequal-cases": Task(SIX_HELP, difficulty=0.95, removes=False),
    "topics": Task(SIX_HELP, difficulty=0.9, topical=True, removes=False),
    "rewrites": Task(novel=(-0.01, 0.03), difficulty=0.8),
}


class World:
    """One draw of a task: its cases, the answers of its model, and its proposer."""

    def __init__(self, task: Task, seed: int):
        self.task, self.seed = task, seed
        draw = np.random.default_rng([seed, 0])
        self.effects = task.effects or draw.normal(*task.novel, 5000)
        self.proposals = 0
        self._difficulty = draw.normal(size=CASES)
        self._topic = draw.integers(TOPICS, size=CASES)
        self._helpful = sum(effect > 0 for effect in task.effects)
        self._choices = random.Random(seed)
        self._passes = {}

    def true_score(self, system: str | None) -> float:
        """The pass rate on endless fresh cases."""
        return float(self._chances(rules_of(system)).mean())

    def passes(self, system: str | None) -> list[bool]:
        """Whether the prompt passes each case."""
        if system not in self._passes:
            rules, shared = rules_of(system), self.task.difficulty
            own = np.random.default_rng([self.seed, 1, len(rules), *sorted(rules)]).normal(
                size=CASES
            )
            luck = shared**0.5 * self._difficulty + (1 - shared) ** 0.5 * own
            self._passes[system] = (luck < ndtri(self._chances(rules))[self._topic]).tolist()
        return self._passes[system]

    def propose(self, system: str | None, failed: list[int]) -> str:
        """The prompt with one rule more or fewer."""
        self.proposals += 1
        rules = rules_of(system)
        if not self.task.effects:
            return text_of(rules | {self.proposals})
        if self.task.topical and failed and self._choices.random() < 0.5:
            topic = int(self._topic[self._choices.choice(failed)])
            if topic < self._helpful:
                return text_of(rules | {topic})
        rule = {self._choices.randrange(len(self.effects))}
        return text_of(rules ^ rule if self.task.removes else rules | rule)

    def _chances(self, rules: set[int]) -> np.ndarray:
        """The chance of passing a case of each topic."""
        chances = np.full(TOPICS, BASE)
        if not self.task.topical:
            return np.clip(chances + sum(self.effects[rule] for rule in rules), 0.02, 0.98)
        others = sum(self.effects[rule] for rule in rules if rule >= self._helpful)
        chances[:] = 0.7 + others * TOPICS / (TOPICS - self._helpful)
        for topic in range(self._helpful):
            chances[topic] = 0.05 + TOPICS * self.effects[topic] * (topic in rules)
        return np.clip(chances, 0.02, 0.98)


def rules_of(system: str | None) -> set[int]:
    return {int(line.removeprefix("rule-")) for line in (system or "").split()}


def text_of(rules: set[int]) -> str:
    return "\n".join(f"rule-{rule}" for rule in sorted(rules))
