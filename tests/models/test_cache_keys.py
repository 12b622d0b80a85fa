"""Which requests share a cached reply."""

import sqlite3
from contextlib import closing

import httpx2
import pytest
from openai import OpenAI

import evalkit as ek
from tests.support.running import ask

CASE = [{"scenario": "a", "input": "Où?"}]


def at_a_fixed_address():
    """A key holds the endpoint's address, so this client is answered without a port."""
    choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
    reply = {"object": "chat.completion", "choices": [choice]}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))
    return OpenAI(
        base_url="http://127.0.0.1:9/v1",
        api_key="k",
        http_client=httpx2.Client(transport=transport),
    )


def cache_file(ws):
    return closing(sqlite3.connect(f"{ws.path}/.state/cache.sqlite", isolation_level=None))


def test_plain_requests_have_the_keys_that_format_1_gave_them(ws):
    client = at_a_fixed_address()
    logged = ws.client(client)

    def twice(messages):
        for _ in range(2):
            logged.chat.completions.create(model="m", messages=messages, seed=1)
        return "ok"

    build = ws.execution("e")
    build.run(CASE, models=[ek.Model("m", client=client)])
    build.run(CASE, models=[ek.Model("m", client=client, extra_headers={"X-Route": "b"})])
    build.run(CASE, target=twice)
    ws.execution("e", caching_keys=["v2"]).run(
        CASE,
        models=[ek.Model("m", client=client, temperature=0)],
        prompts=[ek.Prompt("p", system="Be brief.")],
        repeats=2,
    )
    with cache_file(ws) as db:
        assert {key.hex() for (key,) in db.execute("select key from replies")} == {
            "704ef280fbf1784d6b870cb0bf3c42aed73056dc30",
            "cc64e3a17b29b1d4a58c4b8fa8d63dce5694249530",
            "8a52286ef893d0d778a5dd392b801a26c12d61da30",
            "8a52286ef893d0d778a5dd392b801a26c12d61da31",
            "49cf7f4d651ea45c16ff6d3c59eec50c1a4a086130",
            "7f0998c435dbc645c63effb1d6067ab96d77142b30",
        }


def answers(results):
    return dict(results.df(["model", "output"]).values)


@pytest.mark.slow
@pytest.mark.parametrize(
    "header",
    ["x-portkey-virtual-key", "accept-language", "content-language", "x-tenant-token", "x-traced"],
)
def test_any_unknown_header_tells_requests_apart(ws, server, header):
    server.script = lambda request: request.headers[header]
    for route in ("one", "two"):
        model = server.model(label="m", extra_headers={header: route})
        client = ws.client(server.client(default_headers={header: route}))
        direct = ws.execution("a").run(CASE, models=[model])
        through = ws.execution("b").run([{"input": "?"}], target=lambda c=client: ask(c, "?"))
        assert [*direct.df().output, *through.df().output] == [route, route]


def test_headers_from_the_environment_count_too(ws, server, monkeypatch):
    server.script = lambda request: request.headers["x-route"]
    for route in ("one", "two"):
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Route: {route}")
        assert ws.execution("a").run(CASE, models=[server.model()]).df().output[0] == route


@pytest.mark.slow
@pytest.mark.parametrize("header", ["traceparent", "x-request-id", "x-api-key", "Helicone-Auth"])
def test_tracing_ids_and_rotated_keys_keep_the_cache(ws, server, header):
    for value in ("first", "second"):
        model = server.model(api_key=value, extra_headers={header: value})
        ws.execution("a").run(CASE, models=[model])
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("through_a_target", [False, True])
def test_variants_that_differ_only_by_key_keep_their_own_replies(ws, server, through_a_target):
    server.script = lambda request: request.headers["authorization"][-1]

    def run(labels, generation):
        keys = {label: f"{generation}-{label}" for label in labels}
        if not through_a_target:
            models = [server.model(label=label, api_key=key) for label, key in keys.items()]
            return ws.execution("e").run(CASE, models=models)
        clients = {label: ws.client(server.client(api_key=key)) for label, key in keys.items()}
        return ws.execution("e").run(
            CASE, models=list(labels), target=lambda model, input: ask(clients[model], input)
        )

    assert answers(run("abc", "old")) == {"a": "a", "b": "b", "c": "c"}
    assert answers(run("cba", "rotated")) == {"a": "a", "b": "b", "c": "c"}
    assert answers(run("b", "rotated")) == {"b": "b"}
    assert len(server.requests) == 3


def test_a_reply_cached_by_format_1_goes_to_one_key_alone(ws, server):
    server.script = lambda request: request.headers["authorization"][-1]
    models = [server.model(label=label, api_key=label) for label in "ab"]
    ws.execution("e").run(CASE, models=models[:1])
    with cache_file(ws) as db:
        db.execute("delete from askers")
    assert answers(ws.execution("e").run(CASE, models=models)) == {"a": "a", "b": "b"}
    assert len(server.requests) == 2


def test_two_keys_under_one_label_are_refused(ws, server):
    with pytest.raises(ek.InputError, match="Give each its own"):
        ws.execution("e").run(CASE, models=[server.model(api_key=key) for key in "ab"])
