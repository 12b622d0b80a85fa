import json

import pandas as pd
import pytest

import evalkit as ek
from tests.support.running import rows


def test_a_demo_model_replays_the_recording_and_nothing_else(ws):
    recorded = pd.read_json(ek.demo_file("results.jsonl"), lines=True)
    [first, *_] = recorded.query("model == 'smollm2-360m' and prompt == 'few-shot'").itertuples()
    prompts = {each["name"]: each for each in json.loads(ek.demo_file("prompts.json").read_text())}
    cases = [{"scenario": "a", "input": first.input}, {"scenario": "b", "input": "Something new"}]

    known, new = rows(
        ws.execution().run(
            cases, models=ek.demo_model("smollm2-360m"), prompts=ek.Prompt(**prompts["few-shot"])
        )
    )

    assert (known["output"], known["tokens_in"]) == (first.output, first.tokens_in)
    assert known["cost"] == pytest.approx(first.cost)
    assert "only replays" in new["error"]
    with pytest.raises(ek.NotFoundError, match="smollm2-135m"):
        ek.demo_model("gpt-5")
