"""Real processes and a real kernel, killed and interrupted."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.running import MODEL, questions

ROOT = Path(__file__).parents[2]
SCRIPT = f"""
import signal, sys, evalkit as ek
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
build = ek.open(sys.argv[1]).execution("build", [ek.ExactMatch()])
build.run({questions(40)}, models={MODEL!r}, concurrency=4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_resumes_and_pays_again_only_for_calls_in_flight(
    ws, build, server, signal_number
):
    stuck, released = threading.Event(), threading.Event()

    def script(request):
        if request.number == 24:  # Twenty are answered, and each of four workers has asked again.
            stuck.set()
        if request.number > 20:
            released.wait(60)
        return request.text.upper()

    server.script = script
    command = [sys.executable, "-c", SCRIPT, ws.path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stuck.wait(60)
            assert ws.executions["state"].tolist() == ["in_progress"]
            process.send_signal(signal_number)
            _, printed = process.communicate(timeout=30)
        finally:
            process.kill()
            released.set()

    assert process.returncode == -signal_number
    assert signal_number == signal.SIGKILL or "partial: 20 of 40" in printed
    assert ws.executions[["state", "results", "not_run"]].values.tolist() == [["partial", 20, 20]]
    assert ws.results.summary()[["n", "mean", "not_run"]].values.tolist() == [[20, 1, 20]]

    build.run(questions(40), models=MODEL)

    assert len(server.requests) == 40 + 4
    assert ws.results.df()["exact_match"].tolist() == [1] * 40
    assert ws.executions["state"].tolist() == ["completed"]


class Notebook:
    def __init__(self):
        self._kernel, self._client = start_new_kernel(cwd=ROOT)

    def cell(self, code):
        """Run a cell, and return the name of its error, if any, and all that it showed."""
        shown = []
        reply = self._client.execute_interactive(code, timeout=60, output_hook=shown.append)
        return reply["content"].get("ename"), "".join(str(each["content"]) for each in shown)

    def close(self):
        self._client.stop_channels()
        self._kernel.shutdown_kernel(now=True)


@pytest.fixture
def notebook(server, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    opened = Notebook()
    yield opened
    opened.close()


@pytest.mark.slow
def test_a_notebook_runs_cell_after_cell_with_its_own_async_client(ws, server, notebook):
    setup = f"""
import asyncio, os, signal, time, evalkit as ek
from openai import AsyncOpenAI
untouched = asyncio.run, type(asyncio.get_running_loop()).run_until_complete
ws, cases = ek.open({ws.path!r}), {questions(6)}
client = AsyncOpenAI(max_retries=0)

async def app(input):
    messages = [dict(role="user", content=input)]
    reply = await client.chat.completions.create(model={MODEL!r}, messages=messages)
    return reply.choices[0].message.content

def dawdle(input):
    time.sleep(0.5)  # Long enough for the progress bar to appear.
    if input == "q3":
        os.kill(os.getpid(), signal.SIGINT)  # What the stop button does.
        time.sleep(60)
    return "wrong"

def run(name, target=app):
    ws.execution(name, [ek.ExactMatch()], cache=False).run(cases, target=target, timeout=20)
"""
    for code in [setup, "await app('try')", "run('one')", "await app('again')", "run('two')"]:
        error, shown = notebook.cell(code)
        assert error is None, shown

    error, shown = notebook.cell("run('cut', dawdle)")
    assert error == "KeyboardInterrupt"
    assert "partial: 3 of 6" in shown
    assert "exact_match 0%, errors 0, cached 0, $0.0000" in shown.replace("\\u2007", " ")

    same = "assert untouched == (asyncio.run, type(asyncio.get_running_loop()).run_until_complete)"
    assert notebook.cell(f"run('three'); {same}")[0] is None
    scores = ws.results.df().groupby("execution")["exact_match"].sum()
    assert scores.to_dict() == {"one": 6, "two": 6, "cut": 0, "three": 6}
