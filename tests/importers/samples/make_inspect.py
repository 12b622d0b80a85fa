"""Writes capitals.eval and capitals.json.gz with Inspect itself, from a scripted model."""

import gzip
import tempfile
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, match, mean, model_graded_fact, scorer
from inspect_ai.solver import solver


def answer(messages, *_):
    judging = "GRADE" in messages[-1].text
    output = ModelOutput.from_content("demo", "GRADE: P" if judging else "Paris")
    cached = {"input_tokens_cache_read": 24, "input_tokens_cache_write": 6}
    output.usage = (
        ModelUsage(input_tokens=200, output_tokens=5, total_tokens=205)
        if judging
        else ModelUsage(input_tokens=10, output_tokens=2, total_tokens=42, **cached)
    )
    return output


@solver
def fragile():
    async def solve(state, generate):
        if state.sample_id == "peru":
            raise RuntimeError("the tool crashed")
        return await generate(state)

    return solve


@scorer(metrics={"brevity": [mean()], "polite": [mean()]})
def style():
    async def score(state, target):
        return Score(value={"brevity": 0.75, "polite": True})

    return score


task = Task(
    name="capitals",
    dataset=[
        Sample(id="france", input="Capital of France?", target="Paris", metadata={"in": "Europe"}),
        Sample(id="japan", input="Capital of Japan?", target=["Tokyo", "Tōkyō"]),
        Sample(id="peru", input="Capital of Peru?", target="Lima"),
    ],
    solver=fragile(),
    scorer=[match(), model_graded_fact(partial_credit=True), style()],
    epochs=2,
    fail_on_error=False,
)
with tempfile.TemporaryDirectory() as folder:
    model = get_model("mockllm/demo", custom_outputs=answer)
    [ran] = eval(task, model=model, log_dir=folder, display="none")
    log = read_eval_log(ran.location)
    log.eval.revision = None
    for sample in log.samples:  # Tracebacks name the folders of whoever runs this.
        sample.events = [event for event in sample.events if event.event not in ("error", "logger")]
        if sample.error:
            sample.error.traceback = sample.error.traceback_ansi = ""
    write_eval_log(log, "capitals.eval")
    write_eval_log(log, f"{folder}/capitals.json")
    text = Path(folder, "capitals.json").read_bytes()
    Path("capitals.json.gz").write_bytes(gzip.compress(text, mtime=0))
