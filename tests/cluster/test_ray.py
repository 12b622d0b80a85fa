"""engine="ray" on two real nodes. Each call starts new workers, so each test asks for much."""

import importlib
import importlib.util
import os
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pandas as pd
import pytest

import evalkit as ek
from evalkit.core.progress import progress
from evalkit.store.places import Source
from tests.support.openai_server import Answer, Fault, OpenAIServer
from tests.support.ray_cluster import local_cluster
from tests.support.rows import add_logs, files, plain_duckdb
from tests.support.running import ask, questions, rows, shout
from tests.support.s3 import KEYS, S3Server

pytestmark = pytest.mark.server
KEY = "sk-only-the-workers-may-see-this"
A_CENT_A_TOKEN = ek.Price(input=0, output=10_000)


@pytest.fixture(scope="module")
def cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("ray is not installed")
    with local_cluster(nodes=2) as running:
        yield running


@pytest.fixture
def server(cluster, monkeypatch):
    """The default endpoint, which is named only after the nodes have started."""
    with OpenAIServer(api_key=KEY) as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield running


@pytest.fixture
def both_nodes(cluster, tmp_path):
    """A function for workers, which returns its node's id once both nodes have called it."""
    folder = tmp_path / "nodes"
    folder.mkdir()

    def meet():
        import ray

        node = ray.get_runtime_context().get_node_id()
        (folder / node).touch()
        deadline = time.monotonic() + 120
        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:  # noqa: PTH208
            time.sleep(0.02)
        return node

    return meet


def times_scored(ws, metric):
    """Counted in the files, since the `metrics` view would hide a repeat."""
    sql = "select row_id from stored_metrics where metric = ? and error is null"
    return Counter(plain_duckdb(ws.path).execute(sql, [metric]).df()["row_id"])


def awkward_evaluators():
    def parts(output):
        number = int(output.split()[0])
        if number % 7 == 0:
            raise ValueError(f"{number} is unlucky")
        return {"even": number % 2 == 0, "third": ek.Metric(number % 3, scale=(0, 2), reason="r")}

    def mixed(output):
        return [True, 2.5, "text", None, float("nan"), object][int(output.split()[0]) % 6]

    def lazy(output):
        yield ek.Metric(len(output), name="letters")

    def joined(feedback, stars, topic):
        return f"{feedback} {stars} {topic}"

    def timed(output):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # On the main thread only.
        return True

    async def awaited(output):
        return len(output)

    return [
        *(parts, mixed, lazy, joined, timed, awaited),
        *(ek.Contains("1"), ek.Regex(r"\b(\d)\1"), ek.JsonSchema({"type": "number"})),
        *(ek.MaxCost(0.5), ek.Bleu(), ek.Rouge(), ek.Relevance()),
        ek.Sql("ratio", "10 // (length(output) - 6)"),
    ]


def test_metrics_are_those_of_the_local_engine(server, tmp_path):
    def interpret(metric):
        return ek.Metric(metric.value > 6, name="long") if metric.name == "letters" else None

    def metrics(engine):
        ws = ek.open(tmp_path / engine)
        for start in (0, 30):
            add_logs(ws, *map(log, range(start, start + 30)))
        ws.feedback("log-1", -1)
        ws.label(["log-1", "log-40"], "stars", 4.0)
        with pytest.warns(UserWarning, match="has an error in place of a value"):
            ws.logs.where(id=ek.ne("log-5")).evaluate(
                awkward_evaluators(), "gpt-4o-mini", interpret=interpret, engine=engine
            )
        stored = ws.sql("select * exclude (created_at) from metrics order by row_id, metric")
        # A row without a value has the kind and scale that were known when its turn came.
        empty = stored["value"].isna() & stored["label"].isna()
        stored.loc[empty, ["kind", "scale_low", "scale_high"]] = None
        return stored, len(ws.evaluator_logs)

    def log(number):
        return {
            "input": f"q{number}",
            "output": f"{number} días",
            "error": "Down" if number == 9 else None,
            "cost": number / 50 if number % 4 else None,
            "metadata": {"topic": number % 3, "expected": "12 días"},
        }

    (local, local_calls), (spread, spread_calls) = metrics("local"), metrics("ray")
    pd.testing.assert_frame_equal(spread, local)
    assert spread_calls == local_calls == 58
    by_row = spread.set_index(["row_id", "metric"])
    assert by_row.loc[("log-1", "joined"), "label"] == "-1 4.0 1"
    assert by_row.loc[("log-14", "third"), "error"] == "ValueError: 14 is unlucky"
    assert spread.query("metric == 'timed'")["value"].sum() == 58


def test_results_are_those_of_the_local_engine(server, tmp_path):
    server.script = lambda request: (
        Fault(400) if request.text == "q3" else Answer(request.text.upper(), delay=0.05)
    )

    def verdict(output, judge):
        return judge(f"is {output} loud?") == f"IS {output} LOUD?"

    def results(engine):
        ws = ek.open(tmp_path / engine)
        client = ws.client(server.client(max_retries=0), {"app": "shop"})

        def app(input, model):
            if input == "q4":
                time.sleep(600)
            return date(2026, 3, 1) if input == "q5" else ask(client, input, model)

        build = ws.execution("build", [ek.ExactMatch(), verdict], judge="gpt-4o-mini")
        server.requests.clear()
        models = ["gpt-4o", "gpt-4o-mini"]
        found = build.run(questions(8), target=app, models=models, timeout=3, engine=engine)
        assert len(ws.logs.where("result_id in (from (select id from results))")) == 12
        assert len(ws.logs.where(metadata={"app": "shop"})) == 12
        frame = found.df().drop(columns=["id", "run", "created_at", "duration_ms"])
        return frame.sort_values(["scenario", "model"], ignore_index=True), len(server.requests)

    (local, local_calls), (spread, spread_calls) = results("local"), results("ray")
    pd.testing.assert_frame_equal(spread, local)
    # Both models' equal answers are judged once, even when two workers ask at the same time.
    assert spread_calls == local_calls == 12 + 6
    assert spread["exact_match"].sum() == 10
    assert spread["error"].notna().sum() == 4
    written = (path.read_bytes() for path in (tmp_path / "ray").rglob("*") if path.is_file())
    assert not any(KEY.encode() in content for content in written)


def test_files_and_steps_reach_workers_and_come_back(ws, cluster):
    def note(text):
        return ek.File(text.encode(), "text/plain")

    def app(input):
        draft = note(f"draft of {input.data.decode()}")
        with ek.step("write", kind="tool") as step:
            step.output = {"draft": draft}
        answer = note(f"answer to {input.data.decode()}")
        return answer if input.data == b"q0" else {"page": answer}

    def said(input, output):
        file = output if isinstance(output, ek.File) else output["page"]
        return f"{input.data.decode()}: {file.data.decode()}"

    def drafted(steps):
        return steps[0]["output"]["draft"].data.decode()

    cases = [{"scenario": f"q{n}", "input": note(f"q{n}")} for n in range(2)]
    results = ws.execution("build").run(cases, target=app, engine="ray")
    del cases
    results.evaluate([said], engine="ray").evaluate([drafted], engine="ray")
    assert sorted(ws.results.df()[["said", "drafted"]].to_numpy().tolist()) == [
        [f"q{n}: answer to q{n}", f"draft of q{n}"] for n in range(2)
    ]


def test_a_node_dies_and_each_row_is_scored_once(ws, cluster, server, both_nodes, monkeypatch):
    add_logs(ws, *({"output": f"answer {number}"} for number in range(200)))
    asked, killed, bars = threading.Semaphore(0), threading.Event(), []

    def script(request):
        if request.number > 20:
            asked.release()
            killed.wait(120)
        return "yes"

    def node(output, judge):
        here = both_nodes()
        return judge(output) and here

    def kill():
        # With one call in flight a worker, both nodes are now in the middle of a job.
        assert asked.acquire(timeout=120) and asked.acquire(timeout=120)
        cluster.kill_node()
        killed.set()

    server.script = script
    monkeypatch.setattr(
        "evalkit.runs.evaluate.progress",
        lambda *args: bars.append(progress(*args)) or bars[-1],
    )
    with ThreadPoolExecutor() as threads:
        killing = threads.submit(kill)
        ws.logs.evaluate([node], "gpt-4o-mini", concurrency=2, budget_usd=5, engine="ray")
        killing.result()
    cluster.add_node()
    assert times_scored(ws, "node") == {f"log-{number}": 1 for number in range(200)}
    assert len(server.requests) == 201  # Only the call that was in flight is paid for twice.
    [bar] = bars
    assert bar.n == bar.total == 200


def test_a_node_dies_and_each_case_has_one_result(ws, cluster, both_nodes, tmp_path):
    def app(input):
        node = both_nodes()
        if int(input[1:]) >= 10:
            (tmp_path / f"stuck-{node}").touch()
            while not (tmp_path / "killed").exists():
                time.sleep(0.02)
        return ek.Output(input.upper(), metadata={"node": node})

    def kill():
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("stuck-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        cluster.kill_node()
        (tmp_path / "killed").touch()

    with ThreadPoolExecutor() as threads:
        threads.submit(kill)
        ws.execution("build", [ek.ExactMatch()]).run(questions(40), target=app, engine="ray")
    cluster.add_node()
    stored = rows(ws.history)
    assert [row["output"] for row in stored] == [f"Q{number}" for number in range(40)]
    assert list(times_scored(ws, "exact_match").values()) == [1] * 40
    assert len({str(row["metadata"]) for row in stored[:10]}) == 2
    assert ws.sql("select finished from runs")["finished"].all()


def test_workers_share_one_budget_and_the_cache(ws, server, both_nodes):
    server.script = lambda _: Answer("yes", tokens_out=1)
    judge = ek.Model("judge", price=A_CENT_A_TOKEN, max_tokens=1)
    add_logs(ws, *({"output": f"answer {number}"} for number in range(60)))

    def agrees(output, judge):
        both_nodes()
        return judge(output) == "yes"

    with pytest.raises(ek.BudgetError, match=r"\$0\.25 of the \$0\.255 budget"):
        ws.logs.evaluate([agrees], judge, budget_usd=0.255, engine="ray")
    assert len(server.requests) == len(times_scored(ws, "agrees")) == 25
    assert ws.evaluator_logs.df()["cost"].sum() == pytest.approx(0.25)
    assert ws.logs.evaluate([agrees], judge, engine="ray").df()["agrees"].sum() == 60
    assert len(server.requests) == 60


def test_a_run_stops_at_its_budget(ws, server, capsys):
    server.script = lambda _: Answer("yes", tokens_out=1)
    model = ek.Model("app", client=server.async_client(), price=A_CENT_A_TOKEN, max_tokens=1)
    found = ws.execution("build").run(questions(60), models=model, budget_usd=0.255, engine="ray")
    assert len(found) == len(server.requests) == len(ws.logs) == 25
    assert "The run is partial: 25 of 60" in capsys.readouterr().err


def test_an_interrupt_keeps_results_logs_open_calls_and_frees_the_cpus(ws, server):
    import ray

    def script(request):
        if request.text == "q6":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return Answer("yes", delay=5 * (request.text == "q6"))

    server.script = script
    with pytest.raises(KeyboardInterrupt):
        ws.execution("build").run(questions(20), models="gpt-4o", concurrency=1, engine="ray")
    assert len(ws.history) == 6
    assert ws.logs.df()["success"].tolist() == [True] * 6 + [False]
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_rows_that_move_are_scored_and_deleted_ones_reported(ws, cluster, tmp_path):
    for start in range(0, 40, 10):
        add_logs(ws, *({"output": str(number)} for number in range(start, start + 10)))
    before = set(files(ws, "logs"))

    def number(output):
        (tmp_path / "started").touch()
        while not (tmp_path / "moved").exists():
            time.sleep(0.02)
        return int(output)

    def move():
        try:
            while not (tmp_path / "started").exists():
                time.sleep(0.02)
            for _ in range(20):
                add_logs(ws, *[{"output": "-1"}] * 10)
            ws.logs.where(output=["38", "39"]).delete()
        finally:
            (tmp_path / "moved").touch()

    threading.Thread(target=move, daemon=True).start()
    with pytest.warns(UserWarning, match="2 rows were deleted before"):
        ws.logs.evaluate([number], engine="ray")
    assert before.isdisjoint(files(ws, "logs"))
    assert times_scored(ws, "number") == {f"log-{number}": 1 for number in range(38)}
    assert len(ws.logs.where("number = output::int")) == 38


def test_what_cannot_travel_is_refused_before_anything_is_stored(ws, cluster):
    lock = threading.Lock()

    def app(input):
        with lock:
            return input

    with pytest.raises(ek.InputError, match=r"_thread\.lock.*inside the function"):
        ws.execution("build").run(questions(2), target=app, engine="ray")
    assert ws.sql("from runs").empty


def test_a_module_that_workers_lack_is_named(ws, cluster, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def fine(output):\n    return True\n")
    monkeypatch.syspath_prepend(tmp_path)
    add_logs(ws, {"output": "a"})
    with pytest.raises(ek.ClusterError, match=r"No module named 'only_here'.*working_dir"):
        ws.logs.evaluate([importlib.import_module("only_here").fine], engine="ray")


def test_a_disk_that_workers_lack_is_named(ws, cluster, tmp_path, monkeypatch):
    add_logs(ws, {"output": "a"})
    monkeypatch.setattr(Source, "of", lambda _: Source(str(tmp_path / "not-mounted"), {}))
    with pytest.raises(ek.ClusterError, match="a disk that every node has"):
        ws.logs.evaluate([ek.ValidJson()], engine="ray")


def test_a_case_that_kills_every_worker_ends_the_run(ws, cluster, monkeypatch):
    monkeypatch.setattr("evalkit.runs.cluster.pool._TRIES", 2)

    def app(input):
        if input == "q2":
            os._exit(1)
        return len(ws.logs) if input == "q1" else shout(input)

    with pytest.raises(ek.ClusterError, match="2 workers in turn died"):
        ws.execution("build").run(questions(4), target=app, concurrency=1, engine="ray")
    fine, queried = rows(ws.history)
    assert fine["output"] == "Q0"
    assert "a workspace can only log calls" in queried["error"]


def test_a_notebook_sends_its_own_functions_and_client(cluster, server, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    cells = [
        f"""import dataclasses, ray, evalkit as ek
from openai import OpenAI
ray.init(address="{cluster.address}", _node_ip_address="127.0.0.1")
ws = ek.open("evals")
client = ws.client(OpenAI())""",
        """@dataclasses.dataclass(eq=False)
class Mentions(ek.Evaluator):
    word: str

    def __call__(self, output):
        return self.word in output

@ek.evaluator(scale=(0, 100))
def letters(output):
    return len(output)

def app(input):
    messages = [{"role": "user", "content": input}]
    reply = client.chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content""",
        """cases = [{"input": text} for text in ("a", "bb", "ccc")]
results = ws.execution("build", [letters]).run(cases, target=app, engine="ray")
results.evaluate([Mentions("BB")], engine="ray");""",
    ]
    server.script = lambda request: request.text.upper()
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    ws = ek.open(tmp_path / "evals")
    found = ws.results.df(["letters", "mentions"]).sort_values("letters")
    assert found.to_numpy().tolist() == [[1, 0], [2, 1], [3, 0]]
    assert len(ws.logs) == 3


def test_workers_read_a_workspace_on_s3(cluster, tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    bucket = S3Server(tmp_path)
    monkeypatch.setenv("EVALKIT_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEYS["access_key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEYS["secret_key"])
    bucket.start()
    try:
        options = {"endpoint_override": bucket.url, "region": "us-east-1"}
        ws = ek.open("s3://team/evals", storage_options=options)
        ws.import_logs(pd.DataFrame({"model": "m", "output": ["x" * n for n in range(1, 101)]}))
        ws.logs.evaluate([ek.evaluator(lambda output: len(output), name="size")], engine="ray")
        assert ws.logs.df()["size"].sum() == 5050
    finally:
        bucket.stop()
