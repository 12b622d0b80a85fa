"""What data/README.md says of the files."""

import json
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.core.message import as_chat

DATA = Path(__file__).parents[2] / "data"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return ek.demo(tmp_path_factory.mktemp("demo") / "evals")


def test_the_folder_is_small():
    assert sum(path.stat().st_size for path in DATA.iterdir()) < 2_000_000


@pytest.mark.slow
def test_each_result_has_the_call_that_its_prompt_makes_of_its_case(demo):
    prompts = {
        each["name"]: ek.Prompt(**each) for each in json.loads((DATA / "prompts.json").read_bytes())
    }
    cases = {case.scenario: case for case in ek.read_cases(DATA / "cases.jsonl")}
    results, logs = demo.results.df(), demo.logs.df().set_index("result_id")
    assert results.groupby(["model", "prompt"]).scenario.nunique().tolist() == [150] * 6
    assert len(logs) == 900
    for result, log in zip(results.itertuples(), logs.loc[results.id].itertuples(), strict=True):
        prompt, case = prompts[result.prompt], cases[result.scenario]
        assert as_chat(log.input) == prompt.messages(case)
        assert (log.output, result.expected) == (result.output, case.expected)
        assert result.prompt_version == prompt.version


def test_the_scores_and_costs_follow_from_the_answers(demo):
    rates = {"smollm2-135m": (0.02, 0.06), "smollm2-360m": (0.05, 0.15)}
    for row in demo.results.df().itertuples():
        answer = row.output.lower()
        last = max(("positive", "negative"), key=answer.rfind)
        assert row.right_label == (last in answer and last == row.expected)
        assert row.exact_match == (answer.replace(".", "").strip() == row.expected)
        rate_in, rate_out = rates[row.model]
        assert row.cost == pytest.approx(
            (row.tokens_in * rate_in + row.tokens_out * rate_out) / 1e6
        )
