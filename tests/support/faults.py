"""A seeded harness that kills a workspace's users, and checks that no row is lost or doubled.

Writers, scorers, importers, mergers and cleaners run as processes beside two readers, one of them
read-only. Each says in a journal what it was told is stored. Half of the kills come at a random
time, and half at a step of the storage protocol. Metrics go through the cache of large ones.
"""

import contextlib
import io
import itertools
import multiprocessing
import os
import random
import signal
import time
import zlib
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path

import pandas as pd

import evalkit as ek
from evalkit.store import aligned, buffer, folder, listing, parts

BATCH = 5
STEPS = [
    (buffer.Buffer, "append"),
    (buffer.Buffer, "_claim"),
    (buffer.Buffer, "_release"),
    (parts, "write_rows"),
    (parts, "write_query"),
    (folder.Folder, "put"),
    (folder.Folder, "publish"),
    (folder.Folder, "remove"),
    (listing.Listing, "merge_into"),
]
CACHE_STEPS = [(aligned, "_Index"), (parts, "final_name"), (aligned.AlignedMetrics, "_update")]


def own_value(scenario):
    """The value of `a`, by which a metric that sits beside the wrong row shows."""
    return zlib.crc32(scenario.encode()) + 0.5


def metric(key, name, value):
    row = {"row_id": key, "row_table": "results"}
    return row | {"metric": name, "kind": "unbounded", "value": value}


def write(ws, key, say, rng):
    """Single results, each with two metrics. Every flush makes files that must be merged."""
    metrics = [metric(key, "a", own_value(key)), metric(key, "b", 1)]
    result = {"id": key, "execution": "written", "scenario": key, "input": key, "run": key}
    ws._store.append(results=[result], metrics=metrics)
    say(f"stored {key} 1")
    if rng.random() < 0.5:
        ws.flush()


def rescore(ws, key, say, rng):
    """A value that is cached, and then replaced."""
    write(ws, key, say, rng)
    for value in (2, 3):
        assert len(ws.history.where(id=key, b=value - 1)) == 1
        ws._store.append(metrics=[metric(key, "b", value)])
        say(f"scored {key} {value}")


def batch(key, output="first"):
    rows = {"scenario": [f"{key}/{i}" for i in range(BATCH)], "input": key, "output": output}
    rows |= {"execution": "imported", "a": list(map(own_value, rows["scenario"])), "b": 2.5}
    return pd.DataFrame(rows)


def bring_in(ws, key, say, rng):
    """Imports, some of which other importers make too."""
    key = key if rng.random() < 0.5 else f"shared-{rng.randrange(200)}"
    ws.import_results(batch(key), metrics=["a", "b"])
    say(f"stored {key} {BATCH}")


def merge(ws, key, say, rng):
    """Another workspace's rows."""
    shard = ek.open(Path(ws._store.state_dir).parents[1] / "shards" / key)
    shard.import_results(batch(key), metrics=["a", "b"])
    ws.merge(shard)
    say(f"stored {key} {BATCH}")


def clean(ws, key, say, rng):
    """Rows that are replaced, cleaned away and deleted."""
    ws.import_results(batch(key), metrics=["a", "b"])
    if rng.random() < 0.5:
        ws.import_results(batch(key, "second"), metrics=["a", "b"])
        say(f"stored {key} {BATCH}")
        with contextlib.redirect_stdout(io.StringIO()):
            ws.clean(replaced=True)
    else:
        ws.results.where(input=key).delete()
        say(f"stored {key} 0")


def verify(ws, journals):
    """Assert that the workspace holds what was acknowledged, once, with its metrics."""
    promised = {"stored": {}, "scored": {}}
    # A read-only reader is promised no row that may still be in the buffer.
    for journal in () if ws._store.read_only else journals.iterdir():
        for line in journal.read_text().split("\n")[:-1]:
            kind, key, number = line.split()
            promised[kind][key] = int(number)
    rows = ws._store.sql("select columns('^(id|scenario|input|output|a|b)$') from history")
    assert len(set(rows["id"].to_pylist())) == len(rows), "a row is doubled"
    batches = defaultdict(Counter)
    for row in rows.to_pylist():
        assert row.get("a") and row.get("b"), f"{row['id']} lacks its metrics"
        assert row["a"] == own_value(row["scenario"]), f"{row['id']} has another row's metric"
        assert row["b"] >= promised["scored"].get(row["id"], 0), f"{row['id']} has a stale metric"
        batches[row["input"]][row["output"]] += 1
    for key, sizes in batches.items():
        whole = {None: 1, "first": BATCH, "second": BATCH}
        assert all(size == whole[output] for output, size in sizes.items()), f"{key} is partial"
    for key, count in promised["stored"].items():
        assert max(batches[key].values(), default=0) == count, f"{key} should have {count} rows"
    doubled = "select 1 from {} group by row_id, metric, created_at having count(*) > 1"
    assert not ws._store.read(
        lambda now: now.db.sql(doubled.format(now.stored("metrics"))).fetchall()
    )
    return len(rows)


def _work(role, root, name, seed):
    rng = random.Random(seed)
    aligned.LEAST_VALUES = 1
    if rng.random() < 0.5:
        steps = CACHE_STEPS if role is rescore else STEPS
        _die_at(*rng.choice(steps), call=rng.randint(1, 6), after=rng.random() < 0.5)
        lifetime = 3.0  # The role may never reach that step.
    else:
        lifetime = rng.uniform(0.02, 1.0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # As sudden as SIGKILL, even inside DuckDB.
    signal.setitimer(signal.ITIMER_REAL, lifetime)
    ws = ek.open(root / "evals")
    journal = os.open(root / "journals" / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for number in itertools.count():
        role(ws, f"{name}-{number}", lambda line: os.write(journal, f"{line}\n".encode()), rng)


def _die_at(owner, step, call, after):
    original, calls = getattr(owner, step), itertools.count(1)

    def deadly(*args, **kwargs):
        if next(calls) == call:
            if after:
                original(*args, **kwargs)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, step, deadly)


def _read(root, done, reads, read_only):
    aligned.LEAST_VALUES = 1
    ws = ek.open(root / "evals", read_only=read_only)
    while not done.is_set():
        verify(ws, root / "journals")
        with reads.get_lock():
            reads.value += 1
        time.sleep(0.3)


def run(root, kills, seed=0):
    """Kill this many workers, four at a time, and return counts of what happened."""
    (root / "journals").mkdir()
    ek.open(root / "evals")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "evalkit.api.public"])
    done, reads, rng = context.Event(), context.Value("i", 0), random.Random(seed)
    readers = [context.Process(target=_read, args=(root, done, reads, ro)) for ro in (False, True)]
    roles = itertools.islice(itertools.cycle([write, bring_in, rescore, clean, merge]), kills)
    waiting = [
        context.Process(target=_work, args=(role, root, f"w{number}", rng.random()))
        for number, role in enumerate(roles)
    ]
    running, endings = {}, Counter()
    try:
        for reader in readers:
            reader.start()
        while waiting or running:
            while waiting and len(running) < 4:
                (worker := waiting.pop()).start()
                running[worker.sentinel] = worker
            for sentinel in wait(list(running)):
                (worker := running.pop(sentinel)).join()
                assert worker.exitcode in (-signal.SIGKILL, -signal.SIGALRM), "a worker failed"
                endings["at a step" if worker.exitcode == -signal.SIGKILL else "at random"] += 1
                worker.close()
    finally:
        done.set()
        for process in (*running.values(), *readers):
            process.join()
    assert [reader.exitcode for reader in readers] == [0, 0], "a reader saw a fault"
    ws = ek.open(root / "evals")
    ws.check()
    return {"kills": dict(endings), "reads": reads.value, "rows": verify(ws, root / "journals")}
