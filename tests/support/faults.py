"""A seeded harness that kills or interrupts a workspace's users, and checks that nothing is lost.

Writers, scorers, importers, mergers, cleaners and evaluators run as processes beside readers, one
of them read-only. Each says in a journal what it was told is stored. A fault comes at a random
time, or at a step of the storage protocol. An interrupted process goes on, as a notebook does.
Metrics go through the cache of large ones. On S3, the processes are on two machines.
"""

import contextlib
import io
import itertools
import multiprocessing
import os
import random
import signal
import time
import traceback
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pandas as pd

import evalkit as ek
from evalkit.store import aligned, bucket, buffer, folder, listing, parts

BATCH = 5
STEPS = [
    (buffer.Buffer, "append"),
    (buffer.Buffer, "_claim"),
    (buffer.Buffer, "_release"),
    (buffer.Buffer, "_remove_spent_files"),
    (parts.RowWriter, "save"),
    (parts, "write_query"),
    (folder.Folder, "put"),
    (folder.Folder, "publish"),
    (folder.Folder, "remove"),
    (folder.Folder, "touch"),
    (listing.Listing, "merge_into"),
]
S3_STEPS = [(bucket.Bucket, name) for name in ("_upload", "_hide", "_try_lease", "remove")]
CACHE_STEPS = [(aligned, "_Index"), (parts, "final_name"), (aligned.AlignedMetrics, "_update")]


def own_value(scenario):
    """The value of `a`, by which a metric that sits beside the wrong row shows."""
    return zlib.crc32(scenario.encode()) + 0.5


def metric(key, name, value):
    row = {"row_id": key, "row_table": "results"}
    return row | {"metric": name, "kind": "unbounded", "value": value}


def write(ws, key, say, rng):
    """Single results, each with two metrics and a step. Every flush makes files to be merged."""
    metrics = [metric(key, "a", own_value(key)), metric(key, "b", 1)]
    result = {"id": key, "execution": "written", "scenario": key, "input": key, "run": key}
    file = ek.File(str(rng.randrange(30)).encode(), "text/plain")
    step = {"id": f"{key}/step", "result_id": key, "input": file}
    if own_value(key) % 3 < 1:  # The buffer holds a long row in another way.
        step["output"] = "long " * 20_000
    ws._store.append(results=[result], metrics=metrics, steps=[step])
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


def freeze(ws, key, say, rng):
    """A saved dataset, and an evaluation with its list of rows."""
    write(ws, key, say, rng)
    ws.evaluation(key, ws.history.where(input=key).save(key), ["a"])
    say(f"frozen {key} 1")


ROLES = [write, bring_in, rescore, clean, merge, freeze]


def verify(ws, journals):
    """Assert that the workspace holds what was acknowledged, once, with its metrics."""
    promised = {"stored": {}, "scored": {}, "frozen": {}}
    # On S3, a read-only reader is promised no row that may still be in a buffer.
    is_blind = ws._store.read_only and ws._store.folder.is_shared
    for journal in () if is_blind else journals.iterdir():
        for line in journal.read_text().split("\n")[:-1]:
            kind, key, number = line.split()
            promised[kind][key] = int(number)
    rows = ws._store.sql("select columns('^(id|scenario|input|output|a|b)$') from history")
    assert len(set(rows["id"].to_pylist())) == len(rows), "a row is doubled"
    astray = """select id from history where execution = 'written'
        and (select count(*) from steps where result_id = history.id) <> 1"""
    assert not len(ws._store.sql(astray)), "a step is lost or doubled"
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
    for key in list(promised["frozen"])[-3:]:
        assert len(ws.evaluations[key].rows()) == len(ws.datasets[key]) == 1, f"{key} is not whole"
    doubled = "select 1 from {} group by row_id, metric, created_at having count(*) > 1"
    assert not ws._store.read(
        lambda now: now.db.sql(doubled.format(now.stored("metrics"))).fetchall()
    )
    return len(rows)


@dataclass(frozen=True)
class Machine:
    """Where a process finds the workspace, and the journals of those that share its buffer."""

    root: Path
    name: str
    address: str
    options: dict | None

    @property
    def journals(self):
        return self.root / f"journals-{self.name}"

    def open(self, **options):
        with mock.patch.dict(os.environ, EVALKIT_STATE_DIR=str(self.root / self.name)):
            return ek.open(self.address, storage_options=self.options, **options)

    def journal(self, name):
        file = os.open(self.journals / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        return lambda line: os.write(file, f"{line}\n".encode())

    def steps(self, role):
        return CACHE_STEPS if role is rescore else STEPS + S3_STEPS * bool(self.options)


def _signal_at(owner, step, number, rng):
    """Have a signal come just before or after one of the next calls of a step."""
    original, calls = getattr(owner, step), itertools.count(1)
    call, after = rng.randint(1, 6), rng.random() < 0.5

    def faulty(*args, **kwargs):
        is_due = next(calls) == call
        if is_due and not after:
            os.kill(os.getpid(), number)
        outcome = original(*args, **kwargs)
        if is_due and after:
            os.kill(os.getpid(), number)
        return outcome

    return mock.patch.object(owner, step, faulty)


def _work_until_killed(role, machine, name, seed):
    rng = random.Random(seed)
    aligned.LEAST_VALUES = 1
    if rng.random() < 0.5:
        _signal_at(*rng.choice(machine.steps(role)), signal.SIGKILL, rng).start()
        lifetime = 1.0  # The role may never reach that step.
    else:
        lifetime = rng.uniform(0.01, 0.4)
    # As sudden as SIGKILL, even inside DuckDB. In CPU time, so that a busy machine gets as far.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, lifetime)
    ws, say = machine.open(), machine.journal(name)
    for number in itertools.count():
        role(ws, f"{name}-{number}", say, rng)


def _kill(context, machines, count, rng):
    jobs = zip(range(count), itertools.cycle(ROLES))
    waiting = [
        context.Process(
            target=_work_until_killed, args=(role, rng.choice(machines), f"w{n}", rng.random())
        )
        for n, role in jobs
    ]
    running, endings = {}, Counter()
    try:
        while waiting or running:
            while waiting and len(running) < 4:
                (worker := waiting.pop()).start()
                running[worker.sentinel] = worker
            for sentinel in wait(list(running)):
                (worker := running.pop(sentinel)).join()
                assert worker.exitcode in (-signal.SIGKILL, -signal.SIGPROF), "a worker failed"
                endings["at a step" if worker.exitcode == -signal.SIGKILL else "at random"] += 1
                worker.close()
    finally:
        for worker in running.values():
            worker.join()
    return endings


def _work_through_interrupts(machine, name, seed, count, listening, at_random):
    """Every other action is interrupted at a step. The parent's signals hit the rest."""
    rng, kept, sent = random.Random(seed), [], []
    aligned.LEAST_VALUES = 1
    ws, say, other_thread = machine.open(), machine.journal(name), ThreadPoolExecutor(1)
    is_armed = is_aimed = False

    def press_ctrl_c(_, frame):
        nonlocal is_armed
        callers = [each for each, _ in traceback.walk_stack(frame)]
        in_evalkit = any(each.f_globals["__name__"].startswith("evalkit.") for each in callers)
        at_step = any(each.f_code.co_name == "faulty" for each in callers[:1])
        if is_armed and in_evalkit and (at_step or not is_aimed):
            is_armed = False
            sent.append(at_step)
            raise KeyboardInterrupt

    def take_locks():
        with ws._store.lock():
            ws._store.buffer.is_empty()

    signal.signal(signal.SIGINT, press_ctrl_c)
    listening.set()
    for number in itertools.count():
        role, is_aimed = rng.choice(ROLES), rng.random() < 0.5
        step = _signal_at(*rng.choice(machine.steps(role)), signal.SIGINT, rng)
        with step if is_aimed else contextlib.nullcontext():
            try:
                is_armed = True
                role(ws, f"{name}-{number}", say, rng)
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)  # As a notebook does, so nothing is cleaned up by chance.
            is_armed = False
        assert len(kept) == len(sent), "an interrupt was swallowed"
        assert signal.getsignal(signal.SIGINT) is press_ctrl_c
        other_thread.submit(take_locks).result(timeout=120)
        if len(sent) == count:
            break
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ws.flush()
    with at_random.get_lock():
        at_random.value += sent.count(False)


def _interrupt(context, machines, count, rng):
    at_random, workers = context.Value("i", 0), []
    try:
        for number in range(4):
            share, listening = len(range(number, count, 4)), context.Event()
            machine = machines[number % len(machines)]
            args = (machine, f"w{number}", rng.random(), share, listening, at_random)
            workers.append(context.Process(target=_work_through_interrupts, args=args))
            workers[-1].start()
            assert listening.wait(120)
        while alive := [worker for worker in workers if worker.is_alive()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rng.choice(alive).pid, signal.SIGINT)
            time.sleep(rng.uniform(0, 0.15))
            assert not any(worker.exitcode for worker in workers), "a worker failed"
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    assert not any(worker.exitcode for worker in workers), "a worker failed"
    return {"at random": at_random.value, "at a step": count - at_random.value}


def _read(machine, done, reads, read_only):
    aligned.LEAST_VALUES = 1
    ws = machine.open(read_only=read_only)
    while not done.is_set():
        verify(ws, machine.journals)
        with reads.get_lock():
            reads.value += 1
        time.sleep(0.3)


def run(root, fault, count, seed=0, s3=None):
    """Cause this many of "kills" or "interrupts" among four workers, and count what happened.

    Args:
        root: An empty folder.
        fault: Which of the two.
        count: How many.
        seed: For the choice of times and steps.
        s3: An S3Server to keep the workspace on.
    """
    if s3:
        machines = [Machine(root, name, f"s3://team/{root.name}", s3.options) for name in "ab"]
    else:
        machines = [Machine(root, "a", str(root / "evals"), None)]
    for machine in machines:
        machine.journals.mkdir()
        machine.open()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "evalkit.api.public"])
    done, reads = context.Event(), context.Value("i", 0)
    readers = [
        context.Process(target=_read, args=(machine, done, reads, read_only))
        for machine, read_only in ((machines[0], False), (machines[-1], True))
    ]
    for reader in readers:
        reader.start()
    try:
        cause = {"kills": _kill, "interrupts": _interrupt}[fault]
        faults = cause(context, machines, count, random.Random(seed))
    finally:
        done.set()
        for reader in readers:
            reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0], "a reader saw a fault"
    for machine in machines:
        rows = verify(ws := machine.open(), machine.journals)
        ws.check()
    return {"faults": dict(faults), "reads": reads.value, "rows": rows}
