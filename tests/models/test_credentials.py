"""Credentials are never stored, and nothing else is taken for one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.credentials import without_credentials
from tests.support.calls import chat, on_disk
from tests.support.openai_server import Fault

KEY = "made-up-key-0123456789"
NAMES = [
    *("api_key", "apiKey", "OPENAI_API_KEY", "x-auth-token", "Helicone-Auth", "password", "token"),
    *("Ocp-Apim-Subscription-Key", "client_secret", "refresh_token", "private_key", "search_key"),
    *("OPENAI_API_KEY_PROD", "apiKey2", "private_key_pem", "auth_header", "secrets", "db_pass"),
    *("pat", "GITHUB_PAT"),
]
HARMLESS = {
    "max_tokens": 5,
    "token_count": "12",
    "author": "a-long-name-with-no-spaces",
    "keywords": ["a-long-word-with-no-spaces"],
    "prompt_cache_key": "0123456789abcdef0123",
    "answer_key": "B",
    "compat": "a-long-word-with-no-spaces",
    "auth_method": "client_credentials",
    "auth_test": "passed",
    "has_password": True,
    "guided_json": {"type": "object", "properties": {"password": {"type": "string"}}},
}
WRAPPERS = [lambda x: {"inner": x}, lambda x: {"fallbacks": [x]}, lambda x: {"all": [[1, x]]}]


@given(st.sampled_from(NAMES), st.lists(st.sampled_from(WRAPPERS), max_size=4), st.booleans())
def test_at_any_depth_only_the_credential_goes(name, wrappers, as_text):
    given, wanted = {**HARMLESS, name: KEY}, HARMLESS
    if as_text:
        given, wanted = (json.dumps({"a": "b", name: value}) for value in (KEY, "[removed]"))
    for wrap in wrappers:
        given, wanted = wrap(given), wrap(wanted)
    assert without_credentials(given) == wanted


@pytest.mark.parametrize("login", ["-u ann:{}", "--user 'ann:{}'", "-u {}:", "\\\n  -uann:{}"])
def test_curl_s_login_goes(login):
    public = without_credentials(f"curl -s {login.format(KEY)} https://example.com")
    assert KEY not in public and public.endswith(" https://example.com")
    assert without_credentials("curl x | docker run -u 1:1") == "curl x | docker run -u 1:1"


def test_no_way_in_stores_one(ws, server):
    nested = {"route": [{"headers": dict.fromkeys(NAMES, KEY), "url": f"https://u:{KEY}@h/"}]}
    raw = {name.encode(): KEY.encode() for name in NAMES}
    client = ws.client(server.client(), metadata=nested | {"raw": raw, "asgi": [*raw.items()]})

    def app(input):
        with ek.log_context(metadata={"db": nested}):
            chat(client, input, extra_body=nested)
        return ek.Output("done", metadata=nested)

    build = ws.execution("e")
    build.run([{"input": "a"}], models=[server.model(extra_body=nested)])
    build.run([{"input": "b"}], target=app)
    with build.scenario("c") as scenario:
        scenario.evaluate("c", output="done", metadata=nested)
    assert all(KEY in json.dumps(request.body) for request in server.requests)
    server.script = lambda _: Fault(400, f"The fallback's key {KEY} is wrong.")
    build.run([{"input": "d"}], models=[server.model(extra_body=nested)])
    build.run([{"input": "e"}], target=lambda input: chat(client, input, extra_body=nested))
    assert len(ws.history) == 5
    assert KEY.encode() not in on_disk(ws) + ws.history.df().to_csv().encode()


@pytest.mark.parametrize("field", ["password", "api_key"])
def test_messages_tools_and_a_cases_own_values_stay(ws, server, field):
    said = json.dumps({field: "hunter2"})
    schema = {"type": "object", "properties": {field: {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "log_in", "parameters": schema}}]
    results = ws.execution("e").run(
        [{"input": said, field: "hunter2"}],
        models=[server.model(extra_body=HARMLESS)],
        prompts=[ek.Prompt("p", tools=tools)],
    )
    assert json.loads(ws.logs.df().request[0]) == server.requests[0].body
    assert results.df(["input", "metadata"]).values.tolist() == [[said, {field: "hunter2"}]]
