import asyncio
import subprocess
import sys
import time
from datetime import timedelta

import pytest

import evalkit as ek
from evalkit.core.concurrency import run_sync
from evalkit.store.cache import Entry, SqliteCache
from tests.support.calls import ask, ask_all, logged, new_caller, says
from tests.support.openai_server import Answer, Fault, OpenAIServer


def files_of(folder):
    return b"".join(path.read_bytes() for path in folder.glob("cache.*"))


def test_a_hit_is_logged_as_free_and_replies_with_the_original_cost_and_time(ws, server):
    server.script = lambda _: Answer("ok", delay=0.02)
    first, second = (ask(new_caller(ws).scope("case"), server.model()) for _ in range(2))
    assert (second.cached, second.cost, second.duration_ms) == (True, first.cost, first.duration_ms)
    assert [(row["cached"], row["cost"], row["duration_ms"]) for row in logged(ws)] == [
        (False, first.cost, first.duration_ms),
        (True, 0, None),
    ]


def test_hits_that_come_together_are_all_logged(ws, server):
    for _ in range(2):
        ask_all(new_caller(ws), server.model(), 20)
    assert (len(ws.logs.where(cached=True)), len(server.requests)) == (20, 20)


def test_what_the_key_holds(ws, server):
    def is_hit(model=None, text="hello", keys=(), **scope):
        scope = new_caller(ws, caching_keys=keys).scope(**{"scenario": "case", **scope})
        return ask(scope, model or server.model(), text).cached

    assert not is_hit()
    assert is_hit(server.model(label="renamed"), result_id="another")
    assert is_hit(server.model(api_key="rotated"))
    with OpenAIServer() as elsewhere:
        assert not is_hit(elsewhere.model())
    assert not is_hit(server.model(temperature=0))
    assert not is_hit(server.model(extra_headers={"x-route": "b"}))
    assert not is_hit(text="hello!")
    assert not is_hit(scenario="other")
    assert not is_hit(iteration=2)
    assert not is_hit(keys=["index-2"])
    assert not is_hit(caching_keys=["index-3"])


def test_a_repeat_within_one_result_is_a_new_call_with_its_own_entry(ws, server):
    server.script = lambda request: str(request.number)
    for _ in range(2):
        scope = new_caller(ws).scope("case")
        assert [ask(scope, server.model()).text for _ in range(3)] == ["1", "2", "3"]


@pytest.mark.parametrize("first_fails", [False, True])
def test_results_that_send_the_same_request_at_once_share_one_call(ws, server, first_fails):
    server.script = lambda request: Answer(str(request.number), delay=0.05)
    if first_fails:
        server.script = lambda request: Fault(400, delay=0.05) if request.number == 1 else "2"
    caller, model = new_caller(ws), server.model()

    async def together():
        calls = (caller.scope("case").chat(model, says("hi")) for _ in range(2))
        return await asyncio.gather(*calls, return_exceptions=True)

    _, second = run_sync(together())
    assert (second.text, second.cached) == (("2", False) if first_fails else ("1", True))


def test_with_the_cache_off_nothing_is_read_or_kept(ws, server):
    hits = [
        ask(new_caller(ws, cache=on).scope(), server.model()).cached for on in (False, True, False)
    ]
    assert hits == [False] * 3


def test_a_price_given_later_applies_to_cached_replies(ws, server):
    server.script = lambda _: Answer("ok", tokens_in=10, tokens_out=0)
    assert ask(new_caller(ws).scope(), server.model("mine")).cost is None
    reply = ask(new_caller(ws).scope(), server.model("mine", price=ek.Price(3, 0)))
    assert (reply.cached, reply.cost) == (True, 3e-5)


def test_an_expired_entry_is_not_served_and_leaves_the_disk_when_dropped(tmp_path):
    brief, lasting = SqliteCache(tmp_path, timedelta(milliseconds=10)), SqliteCache(tmp_path)
    brief.put(b"a", Entry("stale words", 0, 1, 1), "log-a", None)
    lasting.put(b"b", Entry("fresh words", 0, 1, 1), "log-b", None)
    time.sleep(0.02)
    assert (lasting.get(b"a"), brief.get(b"b")) == (None, None)
    assert (lasting.expired(), lasting.drop_expired(), lasting.expired()) == (1, 1, 0)
    assert b"stale words" not in files_of(tmp_path)
    assert lasting.get(b"b").response == "fresh words"


@pytest.mark.parametrize("by", ["first result", "later result", "log"])
def test_a_reply_leaves_the_disk_with_any_row_that_used_it(ws, server, by):
    server.script = lambda request: f"about {request.text} " * 2000
    ask(new_caller(ws).scope(result_id="first result"), server.model(), "private")
    hit = ask(new_caller(ws).scope(result_id="later result"), server.model(), "private")
    ask(new_caller(ws).scope(result_id="other"), server.model(), "public")

    folder = ws._store.state_dir
    assert b"about private" in files_of(folder)
    assert SqliteCache(folder).forget([hit.log_id if by == "log" else by]) == 1
    assert b"about private" not in files_of(folder)
    assert ask(new_caller(ws).scope(), server.model(), "public").cached


@pytest.mark.parametrize("damage", ["garbage", "truncated", "pages", "deleted"])
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    cache, path = SqliteCache(tmp_path), tmp_path / "cache.sqlite"
    cache.put(b"old", Entry("x" * 50_000, 0, 1, 1), "log", None)
    cache._file.database.close()
    content = path.read_bytes()
    path.write_bytes(
        {
            "truncated": content[:6000],
            "pages": content[:4096] + b"\xff" * (len(content) - 4096),
        }.get(damage, b"not a database" * 100)
    )
    if damage == "deleted":
        path.unlink()

    assert cache.get(b"old") is None
    cache.put(b"new", Entry("y", 0, 1, 1), "log", None)
    assert cache.get(b"new").response == "y"


def test_a_cache_that_cannot_be_opened_does_not_stop_calls(ws, server, caplog):
    (ws._store.state_dir / "cache.sqlite").mkdir()
    assert ask(new_caller(ws).scope(), server.model()).text
    assert caplog.text.count("out of use") == 1


@pytest.mark.slow
def test_processes_share_it_and_a_killed_one_loses_nothing(tmp_path):
    code = (
        "import os, sys, pathlib\n"
        "from evalkit.store.cache import SqliteCache, Entry\n"
        "for n in range(200): SqliteCache(pathlib.Path(sys.argv[1]))"
        ".put(f'{sys.argv[2]}{n}'.encode(), Entry('x', 0, 1, 1), 'log', None)\n"
        "os._exit(0)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code, tmp_path, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert all(
        SqliteCache(tmp_path).get(f"{name}{n}".encode()) for name in "ab" for n in range(200)
    )
