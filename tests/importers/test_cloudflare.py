import json
from types import SimpleNamespace

import pytest

import evalkit as ek
from evalkit.importers import cloudflare
from tests.support.cloudflare_server import TOKEN, CloudflareServer, gateway_log

REQUEST = {"model": "demo-1", "messages": [{"role": "user", "content": "Hi"}]}
RESPONSE = {"choices": [{"message": {"content": "Hello"}}]}
SLOW = {
    "id": "d1",
    "name": "slow",
    "filters": [
        {"key": "duration", "operator": "gt", "value": [801]},
        {"key": "cached", "operator": "eq", "value": [0]},
        {"key": "request_content_type", "operator": "eq", "value": ["application/json"]},
        {"key": "model", "operator": "contains", "value": ["demo"]},
    ],
}


@pytest.fixture
def server():
    with CloudflareServer() as server:
        yield server


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time that passes only by sleeping."""
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(cloudflare, "time", clock)
    return clock


@pytest.fixture
def pull(ws, server):
    return lambda **more: ws.import_cloudflare(
        "acme", "shop", **{"token": TOKEN, "base_url": server.url} | more
    )


def test_a_file_of_lines(ws, write, values):
    lines = [
        gateway_log(1, feedback=0),
        gateway_log(
            2, metadata={"path": "mine"}, path="embeddings", step=1, feedback=1, cached=True, cost=0
        ),
        gateway_log(3, metadata=None, success=False, tokens_in=None, cost=None),
    ]
    assert "Cloudflare" in ws.import_logs(write("a.jsonl", [*lines, lines[0]])).format
    assert values("select duration_ms, tokens_total, cost, feedback, metadata from logs") == [
        (801, 18, 0.000022, None, '{"team":"shop"}'),
        (802, 18, 0, 1, '{"step":1,"path":"mine"}'),
        (803, None, None, None, None),
    ]


def test_saved_replies(ws, write, tmp_path, values):
    heads = {"request_head": json.dumps(REQUEST), "response_head": json.dumps(RESPONSE)}
    cut = heads | {"response_head": '{"choices":[{"mess', "response_head_complete": False}
    claude = {"response_head": '{"role": "assistant", "content": [{"type": "text", "text": "Yo"}]}'}
    write("in/a.json", {"success": True, "result": [gateway_log(n) for n in range(4)]})
    for number, more in enumerate((heads, cut, claude)):
        write(f"in/detail{number}.json", {"success": True, "result": gateway_log(number, **more)})
    write("in/datasets.json", {"success": True, "result": [SLOW]})
    write("in/last.json", {"success": True, "result": []})
    done = ws.import_logs(tmp_path / "in")
    assert (done.added, done.duplicates, done.datasets) == (4, 3, ["slow"])
    assert values("select input, output, success, error from logs order by id") == [
        ("Hi", "Hello", True, None),
        ("Hi", None, True, None),
        (None, "Yo", True, None),
        (None, None, True, None),
    ]
    assert len(ws.datasets["slow"]) == 2
    with pytest.raises(ek.InputError, match=r"error reply.*Refused"):
        ws.import_logs(write("b.json", {"success": False, "errors": [{"message": "Refused"}]}))


def test_nothing_is_lost_or_doubled_while_the_log_grows_and_drops_its_oldest(ws, server, pull):
    # 130 logs share one millisecond, and so span pages.
    server.logs = [gateway_log(n, 70_000 if 70 <= n < 200 else None) for n in range(260)]
    ever = {log["id"] for log in server.logs}

    def grow(number):
        if 1 < number < 7:
            server.logs[:] = [*server.logs[1:], gateway_log(300 + number)]
            ever.add(server.logs[-1]["id"])

    server.before = grow
    pull()
    assert sorted(ws.logs.df().id) == sorted(ever)
    assert {query["per_page"] for _, query in server.requests} == {"50"}


@pytest.mark.slow
def test_a_later_pull_asks_only_for_what_is_new_or_came_late(ws, server, pull):
    server.logs = [gateway_log(n) for n in range(300)]
    assert pull().added == 300
    server.requests.clear()
    server.logs.append(gateway_log(300))
    assert pull().added == 1
    assert len(server.requests) == 5  # A count, a page, two for feedback, one for datasets.
    server.logs.append(gateway_log(999, millisecond=200_500))
    assert (pull().added, len(ws.logs)) == (1, 302)


def test_a_pull_that_fails_keeps_its_logs_and_goes_on_from_there(ws, server, pull):
    server.logs = [gateway_log(n) for n in range(200)]
    server.before = lambda number: 500 if number > 2 else None
    with pytest.raises(ek.EvalkitError, match=r"500.*Pull again"):
        pull()
    assert len(ws.logs) == 99
    server.before = lambda number: None
    done = pull()
    assert (done.added, done.duplicates, len(ws.logs)) == (101, 0, 200)


def test_feedback_bodies_and_datasets(ws, server, pull, values):
    server.logs = [gateway_log(n) for n in range(4)]
    server.feedback = {"log00000": 1, "log00001": -1, "log00002": 1, "log00003": 1}
    server.bodies = {"logs/log00000/request": REQUEST, "logs/log00000/response": RESPONSE}
    odd = {
        "id": "d3",
        "name": "odd",
        "filters": [{"key": "wholesale", "operator": "eq", "value": [1]}],
    }
    server.datasets = [SLOW, SLOW | {"id": "d2", "name": "mine"}, odd]
    ws.logs.save("mine")
    done = pull(bodies=True)
    assert values("select input, output from logs where input is not null") == [("Hi", "Hello")]
    assert (done.datasets, len(ws.datasets["slow"]), len(ws.datasets["mine"])) == (["slow"], 2, 4)
    assert "'odd' was left out" in str(done)

    ws.feedback("log00002", -1)
    server.feedback = {"log00001": 1, "log00002": 1}
    del server.logs[3]  # Its thumb was not cleared, so it stays.
    pull()
    assert values("select feedback from logs order by id") == [(None,), (1,), (-1,), (1,)]
    assert not any(
        TOKEN.encode() in f.read_bytes() for f in ws._store.state_dir.parent.rglob("*.json")
    )


def test_the_rate_limit_is_kept_and_a_block_is_waited_out(server, pull, clock):
    pace, sent = cloudflare.Pace(), []
    for _ in range(3000):
        pace.wait()
        sent.append(clock.now)
    assert min(late - early for early, late in zip(sent, sent[1200:], strict=False)) >= 300
    server.before = lambda number: 429 if number == 1 else None
    assert pull().added == 0
    assert clock.now - sent[-1] == 300


def test_what_stops_a_pull(ws, server, pull, monkeypatch):
    monkeypatch.delenv("CLOUDFLARE_API_TOKEN", raising=False)
    with pytest.raises(ek.InputError, match="CLOUDFLARE_API_TOKEN"):
        pull(token=None)
    with pytest.raises(ek.EvalkitError, match="Check the token"):
        pull(token="wrong")
    server.logs, server.ignores_filters = [gateway_log(n) for n in range(60)], True
    with pytest.raises(ek.EvalkitError, match="did not filter"):
        pull()
