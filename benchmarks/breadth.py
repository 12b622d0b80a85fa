"""Every feature on several shapes of generated data: CPU, memory, growth and the ratio to a floor.

    python -m benchmarks.breadth                        # all of it, worst first
    python -m benchmarks.breadth 'slices.*wide' report  # the rows whose "feature shape" matches
    python -m benchmarks.breadth --keep /tmp/breadth --times 10 'report.*long'

Each row runs in a process of its own, with the libraries loaded already, on an input and on one a
tenth of its size. Its floor is the least that plain DuckDB or the bare SDK must do for such a job.
To add a feature, add a line to FEATURES. It needs Linux.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import re
import resource
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import evalkit as ek
from benchmarks.breadth_shapes import SHAPES, build, import_source, text
from benchmarks.scale import COPY, peak_gb
from benchmarks.timing import bare_duckdb
from tests.support.explorer import Page, where

MOST_GROWTH, MOST_RATIO, MOST_SECONDS = 12, 5, 120
LOGS, RESULTS = "short long agent images", "cases documents wide nightly grid metrics"
ALL, PAIRS = f"{LOGS} {RESULTS}", "cases documents wide grid metrics"
PROMPTS = "prompts 100kB 100kB-one"  # In the last, all ask about one document.
# These need no workspace. Their `size` is a number of cases or of calls.
SIZES = {"prompts": 2000, "100kB": 400, "100kB-one": 400, "calls": 2000}


class Feature(NamedTuple):
    """`code` is timed after `setup`. Both, and the floor, see the names that `namespace` gives."""

    name: str
    shapes: str
    floor: str
    code: str
    setup: str = ""


FLOORS = {
    "means": """db().sql(f'''select model, metric, avg(value), var_pop(value), avg(cost)
        from {table} left join metrics on row_id = id group by all''').df()""",
    "text": "db().sql(f'select max(hash(t)) from {table} as t').fetchall()",
    "load": "db().sql(f'from {table}').df()",
    "copy": "db().execute(f\"copy {table} to 'copy.parquet' {COPY}\")",
    "json": "db().execute(f\"copy {table} to 'copy.jsonl'\")",
    "sdk": "ask_all(openai.OpenAI(), cases)",
    "parse": "[json.loads(json.dumps(calls)) for _ in range(20)]",
}
COMPARED = "change = rows.compare()"
LATEST = "'--baseline', f'n{size - 2}', '--candidate', f'n{size - 1}'"
RUN = "ws.execution('e', [ek.ExactMatch()]).run(cases, models=['gpt-4o-mini'])"
PREPARED = "ws.execution('first').run(cases[:1], models=['gpt-4o-mini'])"
FEATURES = [
    # Reading
    Feature("show workspace", ALL, "means", "repr(ws)"),
    Feature("show dataset", ALL, "text", "repr(rows)"),
    Feature("filter", "short long wide", "text", "len(rows.where(app='app-1'))"),
    Feature("search", "short long", "text", "len(rows.where(input=ek.contains('tea')))"),
    Feature("sample", "short long wide", "text", "rows.sample(50).df()"),
    Feature("df", ALL, "load", "rows.df()"),
    Feature("batches", "short long wide", "load", "for _ in rows.batches(): pass"),
    Feature("sql", "short grid", "means", "ws.sql(f'select avg(ok) from {table} group by model')"),
    Feature("sessions", "agent", "load", "ws.sessions.df()"),
    Feature("sessions summary", "agent", "means", "ws.sessions.summary()"),
    Feature("executions", "cases nightly", "means", "ws.executions"),
    Feature("to_cases", "short long agent", "load", "rows.to_cases()"),
    # Statistics
    Feature("summary", ALL, "means", "rows.summary()"),
    Feature("summary by key", "short wide", "text", "rows.summary(by='app')"),
    Feature("summary by week", "short", "means", "rows.summary(by='week', percentiles=True)"),
    Feature("compare", f"short agent {PAIRS}", "means", "rows.compare().df()"),
    Feature("regressions", f"{PAIRS} shared", "load", "change.regressions()", COMPARED),
    Feature("check", "cases grid", "means", "change.markdown(max_broken=0, at_least=.5)", COMPARED),
    Feature("previous", "nightly", "means", "rows.compare(baseline='previous').problems()"),
    Feature("slices", "short long cases documents wide shared", "text", "rows.slices('ok')"),
    Feature("regressed slices", PAIRS, "text", "change.slices()", COMPARED),
    Feature("tradeoffs", "cases grid", "means", "rows.tradeoffs('ok')"),
    Feature("reliability", "cases", "means", "rows.reliability('ok'), rows.flaky('ok')"),
    Feature("agreement", "cases", "means", "rows.agreement('ok', 'human_ok').df()"),
    Feature("calibrate", "cases", "means", "rows.summary(calibrate={'ok': 'human_ok'})"),
    Feature("confusions", "cases", "text", "rows.confusions('output')"),
    Feature("evaluation", "short long", "means", "ws.evaluation('e', [rows]).summary()"),
    Feature("best", "cases grid", "means", "rows.best('ok').df()"),
    Feature("drift", "short", "means", "rows.drift('ok').df()"),
    Feature("topics", "short long", "load", "rows.sample(size // 10).topics(embed=letters).df()"),
    Feature("label queue", "short cases", "load", "rows.label_queue('fine', guide='ok').next(20)"),
    Feature("case set", "short long", "load", "ws.cases.add('kept', rows.sample(size // 10)).df()"),
    # Showing
    Feature("plot scores", "short nightly grid", "means", "rows.plot.scores()"),
    Feature("plot trend", "nightly", "means", "rows.plot.trend()"),
    Feature("plot latency", "short", "means", "rows.plot.latency(), rows.plot.traffic()"),
    Feature("report", f"{ALL} huge shared", "load", "rows.report('report.html')"),
    Feature("report markdown", "documents grid", "means", "rows.report('report.md')"),
    Feature(
        "explorer rows",
        f"{ALL} huge shared",
        "text",
        "ask(table, 'controls', 'overview', 'page', 'detail')",
    ),
    Feature("explorer filter", "long wide", "text", "ask(table, 'page', filters=[app])"),
    Feature("explorer compare", RESULTS, "means", "ask('compare', 'overview', 'cases')"),
    Feature("explorer history", "cases nightly grid", "means", "ask('history', 'trend', 'tree')"),
    Feature("explorer label", "long documents", "text", "ask('label', 'choices', 'current')"),
    # Writing
    Feature("import", ALL, "copy", "import_source(ek.open('new'), shape, source)"),
    Feature("export parquet", "short long agent wide", "copy", "rows.export('out.parquet')"),
    Feature("export jsonl", "short long images", "json", "rows.export('out.jsonl')"),
    Feature("evaluate", "short long wide", "text", "rows.evaluate([ek.Contains('tea')])"),
    Feature("evaluate function", "short long agent", "load", "rows.evaluate([brief])"),
    Feature("feedback", "short", "means", "[ws.feedback(f'log-{n}', 1) for n in range(50)]"),
    Feature("label", "short", "means", "[ws.label(f'log-{n}', 'fine', True) for n in range(50)]"),
    Feature("delete", "short long images grid", "copy", "rows.sample(10).delete()"),
    Feature("merge", "short long images nightly", "copy", "ek.open('new').merge(ws)"),
    Feature("check files", "short long images", "text", "ws.check()"),
    Feature("clean", "nightly", "copy", "ws.clean(keep_executions=10)"),
    # The command line, less the start of Python
    Feature("cli gate", "nightly", "means", f"cli('compare', 'evals', {LATEST})"),
    Feature("cli report", "nightly", "load", "cli('report', 'evals')"),
    Feature("cli sql", "short", "means", "cli('sql', 'evals', 'select count(ok) from logs')"),
    # Running
    Feature(
        "run in a loop",
        "nightly",
        "means",
        "for n in 'abc': ws.execution(n).run([{'input': 1}], target=lambda input: input)",
    ),
    Feature("run", PROMPTS, "sdk", RUN, PREPARED),
    Feature("run cached", PROMPTS, "sdk", RUN, RUN),
    Feature("client", PROMPTS, "sdk", "ask_all(ws.client(openai.OpenAI()), cases)"),
    Feature("ToolCalls", "calls", "parse", "ek.ToolCalls()(calls, calls[::-1])"),
    Feature("ToolCalls ordered", "calls", "parse", "ek.ToolCalls(ordered=True)(calls, calls[1:])"),
]


def namespace(shape: str, size: int, folder: Path) -> dict[str, Any]:
    """What a feature's code may use. The current folder holds its own copy of the workspace."""
    ws = ek.open("evals")

    def ask(view: str, *actions: str, **state: Any) -> None:
        page = Page(ws.explore(view)).show(**state)
        for action in actions:
            page.ask(action)

    def cli(*arguments: str) -> None:
        sys.argv = ["evalkit", *arguments]
        try:
            runpy.run_module("evalkit", run_name="__main__")
        except SystemExit as end:
            assert end.code in (0, 1), end.code  # A gate that fails has done its work.

    def ask_all(client: Any, cases: list[dict[str, str]]) -> None:
        for case in cases:
            messages = [{"role": "user", "content": case["input"]}]
            client.chat.completions.create(model="gpt-4o-mini", messages=messages)

    def letters(texts: list[str]) -> list[list[int]]:
        """A stand-in for a model of embeddings, whose own time is not evalkit's."""
        return [list(map(each.count, "etaoinshrdlucmfw")) for each in texts]

    def brief(input: Any, output: str) -> bool:
        return len(output) < len(input)

    names = {"ek": ek, "ws": ws, "size": size, "COPY": COPY, "import_source": import_source}
    names |= {function.__name__: function for function in (ask, cli, ask_all, letters, brief)}
    names |= {name: importlib.import_module(name) for name in ("json", "openai")}
    if shape in SHAPES:
        table = SHAPES[shape].table
        names |= {"table": table, "rows": getattr(ws, table), "shape": SHAPES[shape]}
        names |= {"db": lambda: bare_duckdb(Path("evals")), "source": folder / "source.parquet"}
        return names | {"app": where("metadata", "is", "app", "app-1")}
    if shape == "calls":
        return names | {"calls": [{"name": "read", "arguments": {"line": n}} for n in range(size)]}
    shared = text(100_000) if shape == "100kB-one" else ""
    length = 100_000 if shape == "100kB" else 200
    cases = [{"input": f"{shared}{text(length)} {n}", "expected": str(n)} for n in range(size)]
    return names | {"cases": cases}


class Used(NamedTuple):
    cpu: float
    peak_mb: float
    error: str = ""


def _measure(code: str, setup: str, shape: str, size: int, folder: Path) -> Used:
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    with tempfile.TemporaryDirectory(dir=folder.parent) as own, contextlib.chdir(own):
        if shape in SHAPES:
            shutil.copytree(folder / "evals", "evals", copy_function=_link_or_copy)
        names = namespace(shape, size, folder)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            try:
                exec(setup, names)
                started = sum(os.times()[:4])
                exec(code, names)
                names["ws"].flush()
            except Exception as error:
                return Used(0, 0, f"{type(error).__name__}: {error}"[:200])
        return Used(max(sum(os.times()[:4]) - started, 0.01), peak_gb() * 1000)


def _link_or_copy(source: str, target: str) -> None:
    (os.link if source.endswith(".parquet") else shutil.copy2)(source, target)


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work, *arguments).result()


def measure(code: str, setup: str, shape: str, size: int, root: Path) -> Used:
    folder = root / f"{shape}-{size}"
    if shape in SHAPES and not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        in_new_process(build, SHAPES[shape], size, folder)
        (folder / "built").touch()
    try:
        return in_new_process(_measure, code, setup, shape, size, folder)
    except BrokenProcessPool:
        return Used(0, 0, f"It ran out of memory, or took over {MOST_SECONDS} s.")


@contextlib.contextmanager
def model_server() -> Iterator[None]:
    command = [sys.executable, Path(__file__).with_name("runner_jobs.py"), "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="benchmark")
            yield
        finally:
            server.kill()


def load_libraries() -> None:
    """What a notebook pays for once."""
    import plotly.graph_objects as go

    go.Figure([go.Scatter(), go.Bar(), go.Heatmap()])
    for name in (
        *("evalkit.api.public", "evalkit.cli", "evalkit.display.report", "evalkit.display.widget"),
        *("aiohttp", "genai_prices.data", "openai.resources.chat", "pyarrow.dataset"),
        *("scipy.optimize", "scipy.special", "scipy.stats"),
    ):
        importlib.import_module(name)


def table(patterns: list[str], times: float, root: Path) -> Iterator[tuple[float, str]]:
    """A line for each row, after how many times it exceeds the nearer of the two limits."""
    floors: dict[tuple[str, str], Used] = {}
    for feature in FEATURES:
        for shape in feature.shapes.split():
            if patterns and not any(re.search(p, f"{feature.name} {shape}") for p in patterns):
                continue
            size = round(times * (SHAPES[shape].size if shape in SHAPES else SIZES[shape]))
            small, large = (
                measure(feature.code, feature.setup, shape, n, root) for n in (size // 10, size)
            )
            if (key := (feature.floor, shape)) not in floors:
                floors[key] = measure(FLOORS[feature.floor], "", shape, size, root)
            title = f"{feature.name:18} {shape:9} {size:9,}"
            if error := small.error or large.error or floors[key].error:
                yield float("inf"), f"{title}  {error}"
                continue
            growth, ratio = large.cpu / small.cpu, large.cpu / floors[key].cpu
            figures = f"{large.cpu:7.2f} {large.peak_mb:7.0f} {growth:7.1f} {ratio:7.1f}"
            line = f"{title} {figures}  {feature.floor}, {floors[key].cpu:.2f} s"
            yield max(growth / MOST_GROWTH, ratio / MOST_RATIO), line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", help="regular expressions; by default, every row")
    parser.add_argument("--times", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs between runs")
    options = parser.parse_args()
    load_libraries()
    with tempfile.TemporaryDirectory() as temporary, model_server():
        root = (options.keep or Path(temporary)).absolute()
        root.mkdir(exist_ok=True)
        lines = []
        for excess, line in table(options.patterns, options.times, root):
            lines.append((excess, line))
            if sys.stderr.isatty():
                print(line, file=sys.stderr)
    print(f"{'':28} {'size':>9} {'CPU s':>7} {'peak MB':>7} {'growth':>7} {'x floor':>7}  floor")
    for excess, line in sorted(lines, reverse=True):
        print(line + "  <" * (excess > 1))
    print(
        f"< grows over {MOST_GROWTH} times for ten times the input, or is over {MOST_RATIO} floors"
    )
    for name, shape in SHAPES.items():
        print(f"{name}: {shape.unit}")


if __name__ == "__main__":
    main()
