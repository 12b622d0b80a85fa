import json

import pytest

import evalkit as ek
from tests.support import quiz

PROMPTS = {
    "rewrite": ek.Prompt("rewriter", system="Rewrite."),
    "answer": ek.Prompt("answerer", system="Answer.", user="{query}"),
}


pytestmark = pytest.mark.filterwarnings("ignore:Too few test cases")


def app(input, prompts):
    """The first stage loses the topic `bees` unless it is named, and the second the others."""
    with ek.step("rewrite", input=input) as step:
        is_lost = "bees" in input and "bees" not in prompts["rewrite"].system
        step.output = query = "lost" if is_lost else input
    return quiz.reply(prompts["answer"].system + " bees", query)


def optimize(ws, **settings):
    return quiz.optimize(ws, prompt=PROMPTS, **{"target": app, "max_calls": 900} | settings)


def test_a_function_mends_each_stage_with_one_change_at_a_time(ws):
    def proposer(prompts, failures):
        failure = failures.iloc[0]
        assert failure["steps"][0]["input"] == failure["input"]
        topic = failure["input"].split()[0]
        return {
            stage: one.replace(system=f"{one.system} {topic}") for stage, one in prompts.items()
        }

    found = optimize(ws, proposer=proposer)
    assert "bees" in found.best["rewrite"].system
    assert {"cats", "dogs"} <= set(found.best["answer"].system.split())
    assert (found.gain.verdict, found.gain.mean) == ("better", 1)
    assert (found.candidates["diff"][1:].str.count(r"\+\+\+ ") == 1).all()
    assert ek.open(ws.path).optimizations["quiz"].promote() == found.best
    assert ws.prompts["rewriter"] == found.best["rewrite"]


@pytest.mark.slow
def test_a_model_sees_each_call_and_names_the_prompt_to_change(ws, server):
    def script(request):
        if request.model != "proposer":
            is_first = request.system.startswith("Rewrite")
            return request.text if is_first else quiz.script(request)
        task = json.loads(request.text)
        rewrite, answer = task["failures"][0]["steps"]
        assert answer["output"] == "wrong"
        text = f"{task['parts']['answer/system']} {rewrite['output'].split()[0]}"
        return {"rationale": "It lacks a topic.", "changes": {"answer/system": text}}

    client, server.script = ws.client(server.client()), script

    def two_calls(input, prompts):
        for prompt in prompts.values():
            messages = prompt.messages(input=input, query=input)
            input = client.chat.completions.create(model="m", messages=messages)
            input = input.choices[0].message.content
        return input

    found = optimize(ws, target=two_calls, proposer=server.model("proposer"), max_calls=130)
    assert found.best["rewrite"] == PROMPTS["rewrite"]
    assert found.gain.diff > 0
    assert "answer/system" in found.diff()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"target": quiz.answer}, "named `prompts`"), ({"proposer": None}, "Pass proposer=")],
)
def test_what_cannot_tune_several_prompts_is_refused(ws, settings, message):
    with pytest.raises(ek.InputError, match=message):
        optimize(ws, **settings)
