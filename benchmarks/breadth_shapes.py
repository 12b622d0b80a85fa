"""Generated workspaces in the shapes that real data has, for benchmarks/breadth.py.

Each has a pass/fail metric `ok`, and a metadata key `app`.
"""

import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

import evalkit as ek
from benchmarks import generated

Row = dict[str, Any]
START = datetime(2026, 1, 1, tzinfo=UTC)
_random = random.Random(0)
_WORDS = [
    "".join(_random.choices("etaoinshrdlucmfw", k=_random.randint(2, 9))) for _ in range(5000)
]
_PAGES = [" ".join(_random.choices(_WORDS, k=100))[:500] for _ in range(8000)]


def text(letters: int) -> str:
    """Words that compress about as well as prose does."""
    return "".join(_random.choices(_PAGES, k=letters // 500 + 1))[:letters]


def _log(n: int, **columns: Any) -> Row:
    return {
        "id": f"log-{n}",
        "created_at": START + timedelta(minutes=n),
        "model": generated.MODELS[n % 3],
        "duration_ms": _random.lognormvariate(6, 1),
        "cost": _random.random() / 100,
        "output": text(200),
        "metadata": json.dumps({"app": f"app-{n % 4}"}),
        "ok": _random.random() < 0.8,
    } | columns


def _result(case: int, **columns: Any) -> Row:
    return {
        "scenario": f"group-{case % 5}.case-{case}",
        "input": f"{_PAGES[case % len(_PAGES)][:150]} {case}",
        "output": text(100),
        "expected": "yes",
        "duration_ms": _random.lognormvariate(6, 1),
        "cost": _random.random() / 100,
        "metadata": json.dumps({"app": f"app-{case % 4}"}),
        "ok": _random.random() < 0.8,
    } | columns


def short_logs(count: int) -> Iterator[Row]:
    return (_log(n, input=text(120)) for n in range(count))


def long_logs(count: int) -> Iterator[Row]:
    return (_log(n, input=text(50_000)) for n in range(count))


def huge_logs(count: int) -> Iterator[Row]:
    return (_log(n, input=text(200_000)) for n in range(count))


def agent_logs(count: int) -> Iterator[Row]:
    """Sessions of twenty calls, each of which sends all that went before: 30 kB on average."""
    history: list[Row] = []
    for n in range(count):
        if n % 20 == 0:
            history = [{"role": "system", "content": text(8000)}]
        history.append({"role": "user", "content": text(2000)})
        request = json.dumps({"model": generated.MODELS[n % 3], "messages": history})
        log = _log(n, session_id=f"session-{n // 20}", request=request)
        history.append({"role": "assistant", "content": log["output"]})
        yield log


def image_logs(count: int) -> Iterator[Row]:
    for n in range(count):
        image = ek.File(b"\x89PNG\r\n\x1a\n" + _random.randbytes(50_000))
        parts = [
            {"type": "text", "text": text(100)},
            {"type": "image_url", "image_url": {"url": image.data_url()}},
        ]
        yield _log(n, request=json.dumps({"messages": [{"role": "user", "content": parts}]}))


def short_results(count: int) -> Iterator[Row]:
    """Two models, which try each case twice."""
    for n in range(count):
        scores: Row = {"human_ok": _random.random() < 0.8 if n % 20 == 0 else None}
        scores["output"] = "yes" if n // 4 % 3 else "no"
        yield _result(n // 4, model=f"m{n % 2}", iteration=1 + n // 2 % 2, **scores)


def long_results(count: int) -> Iterator[Row]:
    for case in range(count // 2):
        asked = text(50_000)
        yield from (_result(case, model=model, input=asked) for model in ("m0", "m1"))


def shared_results(count: int) -> Iterator[Row]:
    """Questions about one long document, which a file holds only once."""
    document = text(50_000)
    return (_result(n // 2, model=f"m{n % 2}", input=document) for n in range(count))


def wide_results(count: int) -> Iterator[Row]:
    for case in range(count // 2):
        values = _random.choices(["v0", "v1", "v2", "v3"], k=300)
        keys = json.dumps({f"key_{k}": value for k, value in enumerate(values)} | {"app": "one"})
        yield from (_result(case, model=model, metadata=keys) for model in ("m0", "m1"))


def nightly_results(executions: int) -> Iterator[Row]:
    for night, case in itertools.product(range(executions), range(50)):
        yield _result(case, execution=f"n{night}", created_at=START + timedelta(days=night))


def grid_results(variants: int) -> Iterator[Row]:
    for variant, case in itertools.product(range(variants), range(200)):
        scores = {f"score_{k}": _random.random() < 0.8 for k in range(49)}
        yield _result(case, model=f"m{variant}", **scores)


def scored_results(metrics: int) -> Iterator[Row]:
    for case, model in itertools.product(range(200), ("m0", "m1")):
        scores = {f"score_{k}": _random.random() < 0.8 for k in range(metrics - 1)}
        yield _result(case, model=model, **scores)


class Shape(NamedTuple):
    """A way to make rows, and the `size` to give it for the larger input."""

    table: str
    rows: Callable[[int], Iterable[Row]]
    size: int
    unit: str


SHAPES = {
    "short": Shape("logs", short_logs, 100_000, "logs of 300 B"),
    "long": Shape("logs", long_logs, 2000, "logs of 50 kB"),
    "huge": Shape("logs", huge_logs, 2000, "logs of 200 kB"),
    "agent": Shape("logs", agent_logs, 2000, "logs that repeat their history"),
    "images": Shape("logs", image_logs, 500, "logs with an image"),
    "cases": Shape("results", short_results, 100_000, "short results"),
    "documents": Shape("results", long_results, 2000, "results of 50 kB"),
    "shared": Shape("results", shared_results, 10_000, "results with one input of 50 kB"),
    "wide": Shape("results", wide_results, 10_000, "results with 300 keys"),
    "nightly": Shape("results", nightly_results, 2000, "executions"),
    "grid": Shape("results", grid_results, 40, "variants with 50 metrics"),
    "metrics": Shape("results", scored_results, 200, "metrics of 400 results"),
}


def build(shape: Shape, size: int, folder: Path) -> None:
    """Write `source.parquet`, and import it into the workspace `evals`."""
    rows = iter(shape.rows(size))
    first = pa.Table.from_pylist(list(itertools.islice(rows, 1000)))
    with pq.ParquetWriter(folder / "source.parquet", first.schema, compression="zstd") as writer:
        batch, per_group = first, max(1000, (32 << 20) * len(first) // first.nbytes)
        while len(batch):
            writer.write_table(batch)
            batch = pa.Table.from_pylist(list(itertools.islice(rows, per_group)), first.schema)
    import_source(ek.open(folder / "evals"), shape, folder / "source.parquet")


def import_source(ws: ek.Workspace, shape: Shape, source: Path) -> None:
    metrics = [field.name for field in pq.read_schema(source) if field.type == pa.bool_()]
    getattr(ws, f"import_{shape.table}")(source, metrics=metrics)
