"""What can be tuned, and by whom."""

import json

import numpy as np
import pytest

import evalkit as ek
from tests.support import quiz
from tests.support.openai_server import Answer, Fault

pytestmark = pytest.mark.filterwarnings("ignore:Too few test cases")

FEW = quiz.cases(60)
TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Finds things.",
        "parameters": {
            "type": "object",
            "properties": {"description": {"type": "string"}, "limit": {"type": "integer"}},
        },
    },
}


def with_proposer(server, propose, agent=quiz.script):
    """The settings for a server that plays both the agent and the proposer."""

    def script(request):
        return propose(json.loads(request.text)) if request.model == "gpt-4o" else agent(request)

    server.script = script
    return {"model": server.model(), "proposer": server.model("gpt-4o"), "train": FEW}


@pytest.mark.slow
def test_a_model_proposes_from_training_failures_reasons_and_notes(ws, server):
    def graded(output):
        return ek.Metric(output == "right", reason="It ignored the topic.")

    def propose(task):
        topic = task["failures"][0]["input"].split()[0]
        changes = {"system": f"{task['parts']['system']} Mind {topic}."}
        return f"```json\n{json.dumps({'rationale': f'Name {topic}.', 'changes': changes})}\n```"

    held_out = {"validation": quiz.cases(24, 100), "test": quiz.cases(24, 200)}
    settings = with_proposer(server, propose) | held_out
    found = quiz.optimize(ws, evaluators=[graded], notes="Stay polite.", **settings)

    asked = [request for request in server.requests if request.model == "gpt-4o"]
    assert found.gain.diff == 0.75
    assert all("Stay polite." in r.system and "It ignored the topic." in r.text for r in asked)
    secret = [case["input"] for cases in held_out.values() for case in cases]
    assert not any(text in json.dumps(request.body) for request in asked for text in secret)
    first = found.candidates.iloc[1]
    topic = first["rationale"].removeprefix("Name ")
    assert first["parent"] == 0 and f"+Answer. Mind {topic}" in first["diff"]
    calls = found.usage.set_index(["stage", "role", "model"])["calls"].to_dict()
    assert calls == {
        ("search", "agent", "gpt-4o-mini"): found.runs - 48,
        ("search", "proposer", "gpt-4o"): len(asked),
        ("test", "agent", "gpt-4o-mini"): 48,
    }
    assert len(ws.logs) == 0 and len(ws.evaluator_logs) == len(server.requests)


def test_tool_descriptions_change_but_never_names_or_types(ws, server):
    def agent(request):
        described = json.dumps(request.body["tools"])
        return quiz.reply(described, request.text)

    changes = {"tools.look_up": "Finds bees.", "tools.look_up.description": "Of cats or dogs."}
    settings = with_proposer(server, lambda task: {"changes": changes}, agent)
    found = quiz.optimize(ws, prompt=quiz.BASELINE.replace(tools=[TOOL]), tune="tools", **settings)

    assert found.best.tools[0]["function"] == {
        "name": "look_up",
        "description": "Finds bees.",
        "parameters": {
            "type": "object",
            "properties": {
                "description": {"type": "string", "description": "Of cats or dogs."},
                "limit": {"type": "integer"},
            },
        },
    }


def test_skills_are_added_and_removed_and_the_template_reworded(ws, server):
    changes = {"skills.pets": "bees cats dogs", "skills.old": "", "user": "{input} Thanks."}
    settings = with_proposer(server, lambda task: {"changes": changes})
    prompt = quiz.BASELINE.replace(skills={"old": "Be wrong.", "kept": "Be brief."})

    best = quiz.optimize(ws, prompt=prompt, tune=["skills", "user"], **settings).best

    assert best == prompt.replace(
        user="{input} Thanks.", skills={"kept": "Be brief.", "pets": "bees cats dogs"}
    )


def retyped(tool):
    return json.loads(json.dumps(tool).replace("integer", "number"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tune", "changes", "why"),
    [
        (["system"], {"user": "{input}!"}, "`user`, which is not in tune"),
        (["user"], {"user": "No question."}, "variable {input}"),
        (["system"], {"system": "Say {expected}."}, "variable {expected}"),
        (["tools"], {"tools": [retyped(TOOL)]}, "names or types"),
        (["tools"], {"tools": None}, "names or types"),
    ],
)
def test_a_proposal_that_changes_what_must_stay_is_never_run(ws, tune, changes, why):
    baseline, run = quiz.BASELINE.replace(tools=[TOOL]), set()

    def target(input, prompt):
        run.add(prompt)
        return quiz.answer(input, prompt)

    found = quiz.optimize(
        ws,
        prompt=baseline,
        target=target,
        tune=tune,
        proposer=lambda prompt, failures: prompt.replace(**changes),
    )

    assert run == {baseline} and found.stop_reason == "stalled"
    assert why in " ".join(repr(found).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply", ["I cannot.", {"changes": {"system": 7}}, {"changes": {"x": ""}}, Answer(refusal="No")]
)
def test_an_unreadable_proposer_is_given_up_on_after_a_few_calls(ws, server, reply):
    found = quiz.optimize(ws, **with_proposer(server, lambda task: reply))

    assert (found.stop_reason, found.best) == ("stalled", quiz.BASELINE)
    assert sum(request.model == "gpt-4o" for request in server.requests) == 6


def test_a_proposer_that_is_down_stops_the_search(ws, server):
    with pytest.raises(ek.EndpointError):
        quiz.optimize(ws, **with_proposer(server, lambda task: Fault(503)))
    assert ws.optimizations["quiz"].stop_reason == "outage"


def test_examples_come_from_training_cases_with_no_proposer(ws):
    def copycat(input, messages):
        return quiz.reply(" ".join(turn["content"] for turn in messages[:-1]), input)

    held_out = {"validation": quiz.cases(40, 100), "test": quiz.cases(40, 200)}
    found = quiz.optimize(ws, target=copycat, proposer=None, train=FEW, **held_out)

    solved = [{"input": case["input"], "output": "right"} for case in FEW]
    assert found.gain.diff == 0.75 and found.best.system == "Answer."
    for number in found.candidates["candidate"]:
        assert all(example in solved for example in found.prompt(number).examples)


def test_the_model_is_chosen_from_a_list(ws, server):
    server.script = lambda request: "right" if request.model == "gpt-4o" else quiz.script(request)
    models = [server.model(name) for name in ("gpt-4o-mini", "gpt-4.1-nano", "gpt-4o")]

    found = quiz.optimize(ws, model=models, proposer=None, train=FEW)

    assert (found.best, found.best_model, found.gain.verdict) == (
        quiz.BASELINE,
        models[2],
        "better",
    )
    found.promote()
    assert ws.prompts.versions("quiz")["model"].iloc[-1] == "gpt-4o"


@pytest.mark.slow
def test_conversations_are_played_by_the_judge(ws, server):
    def script(request):
        if request.model == "gpt-4o":
            goal = next(topic for topic in quiz.TOPICS if topic in request.system)
            return "[GOAL MET]" if request.text in ("right", "wrong") else f"{goal} please"
        return quiz.script(request)

    def proposer(prompt, failures):
        assert [turn["role"] for turn in failures["messages"][0]][-2:] == ["user", "assistant"]
        return prompt.replace(system="bees cats dogs"), "Name them all."

    server.script = script
    found = quiz.optimize(
        ws,
        model=server.model(),
        judge=server.model("gpt-4o"),
        user=ek.SimulatedUser(max_turns=2),
        train=[{"goal": case["input"], "expected": "right"} for case in quiz.cases(40)],
        proposer=proposer,
    )

    assert found.gain.mean == 1 and found.candidates["rationale"][1] == "Name them all."
    assert set(found.usage.query("role == 'judge'")["model"]) == {"gpt-4o"}


@pytest.mark.slow
def test_a_config_is_reused_and_overridden_and_takes_files_and_logs(ws, server, tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text("\n".join(map(json.dumps, FEW)))
    client = ws.client(server.client())
    for case in quiz.cases(20):
        client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": case["input"]}]
        )

    def right(output) -> bool:
        return output == "right"

    config = ek.OptimizerConfig(
        train=path, evaluators=[right], target=quiz.answer, proposer=quiz.name_a_topic
    )
    ws.prompts.save(quiz.BASELINE)

    assert ws.optimize("file", "quiz", config).gain.mean == 1
    assert sum(ws.optimize("logs", "quiz", config, train=ws.logs).cases.values()) == 20
    assert list(ws.optimizations) == ["file", "logs"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tune": ["sytem"]}, "Did you mean 'system'"),
        ({"tune": ["system"], "proposer": None}, "takes a proposer"),
        ({"tune": ["tools"]}, "the prompt has none"),
        ({"tune": ["model"]}, "give several"),
        ({"evaluators": []}, "nothing to judge"),
        ({"evaluators": [ek.Relevance()]}, "needs a judge"),
        ({"weights": {"exact": 1}}, "Did you mean 'exact_match'"),
        ({"weights": {"exact_match": -1}}, "0 or more"),
        ({"weights": {"exact_match": 0}}, "Every metric weighs 0"),
        ({"guards": ["safe"]}, "guards= names 'safe'"),
        ({"max_calls": 10}, "too little"),
        ({"max_calls": 2.5}, "whole number"),
        ({"max_candidates": 10**6}, "at most"),
        ({"target": lambda input: "right"}, "would never see the candidates"),
        ({"target": None}, "nothing to run"),
        ({"train": None}, "no cases"),
        ({"prompt": 7}, "ek.Prompt"),
        ({"holdout": False, "test": FEW}, "`train` alone"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(ws, settings, message):
    with pytest.raises(ek.InputError, match=message):
        quiz.optimize(ws, **settings)
    assert not ws.optimizations


@pytest.mark.slow
@pytest.mark.parametrize("thoughts", ["", "<think>Say {more}.</think>\n"])
def test_a_proposal_may_speak_of_thinking_tags(ws, server, thoughts):
    system = "Reason within <think></think> about bees, cats and dogs."
    reply = thoughts + json.dumps({"changes": {"system": system}})
    found = quiz.optimize(ws, max_candidates=1, **with_proposer(server, lambda task: reply))
    assert found.best.system == system


def test_a_proposal_is_found_amid_prose(ws, server):
    system = "Mind bees, cats and dogs."
    reply = f"Here it is:\n```json\n{json.dumps({'changes': {'system': system}})}\n```\nGood luck!"
    found = quiz.optimize(ws, max_candidates=1, **with_proposer(server, lambda task: reply))
    assert found.best.system == system


def test_an_example_shows_one_of_a_choice_of_answers(ws):
    train = [{**case, "expected": np.array(["right", "correct"])} for case in FEW]
    settings = {"target": lambda messages: "wrong", "proposer": None, "max_candidates": 1}
    found = quiz.optimize(ws, train=train, **settings)
    assert {example["output"] for example in found.prompt(1).examples} == {"right"}
