"""What `evalkit/core/internals.py` relies on in other libraries, one test for each."""

import asyncio
import gc
import re
from pathlib import Path

import aiohttp
import httpx2
import pytest

import evalkit
from evalkit.core import internals
from tests.support.calls import says
from tests.support.openai_server import OpenAIServer


def test_no_other_module_reaches_into_the_collector_or_asyncio():
    reaching = re.compile(r"\bgc\.|asyncio\._|f_locals|_base_client")
    sources = Path(evalkit.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if reaching.search(path.read_text())] == ["internals.py"]


def test_a_running_loop_can_be_set_aside():
    async def cell():
        with internals.loop_set_aside(loop := asyncio.get_running_loop()):
            inner = asyncio.run(asyncio.sleep(0, "ran"))
        return inner, asyncio.get_running_loop() is loop

    assert asyncio.run(cell()) == ("ran", True)


def test_a_client_works_on_another_loop_once_its_idle_connections_are_closed():
    client = httpx2.AsyncClient()

    async def post(url):
        response = await client.post(f"{url}/chat/completions", json={"messages": says("hi")})
        await internals.close_idle_connections()
        return response.status_code

    with OpenAIServer() as server:
        assert [asyncio.run(post(server.url)) for _ in range(2)] == [200, 200]


def test_an_aiohttp_request_can_be_answered_without_a_server(monkeypatch):
    async def answer(request, send):
        return internals.aiohttp_response(request, "application/json", b'{"a": 1}')

    send, sent = getattr(aiohttp.ClientSession, internals.AIOHTTP_SEND), []
    monkeypatch.setattr(
        aiohttp.ClientSession,
        internals.AIOHTTP_SEND,
        lambda *a, **k: sent.append(1) or send(*a, **k),
    )

    async def post(url):
        async with aiohttp.ClientSession(middlewares=[answer]) as session:
            assert internals.aiohttp_middlewares(session) == (answer,)
            async with session.post(url) as response:
                return response.status, await response.json()

    with OpenAIServer() as server:
        assert (asyncio.run(post(server.url)), sent, server.requests) == ((200, {"a": 1}), [1], [])


def test_openais_stream_helper_and_default_http_client():
    with OpenAIServer() as server:
        client = server.client()
        with client.chat.completions.stream(model="m", messages=says("hi")) as helper:
            assert type(internals.raw_stream(helper)).__name__ == "Stream"
    assert any(map(internals.is_default_http_client, vars(client).values()))
    assert not internals.is_default_http_client(httpx2.Client())


def test_a_copy_of_googles_client_wraps_its_calls_and_leaves_the_original_open():
    genai = pytest.importorskip("google.genai")
    calls = []

    def wrap(send):
        return lambda *args, **options: calls.append(send.__name__) or send(*args, **options)

    async def ask(client):
        await client.aio.models.generate_content(model="m", contents="hi")

    with OpenAIServer() as server:
        original = genai.Client(api_key="k", http_options={"base_url": server.root})
        copy = internals.gemini_copy(original, wrap)
        copy.chats.create(model="m").send_message("hi")
        asyncio.run(ask(copy))
        assert isinstance(copy, genai.Client)
        del copy
        gc.collect()
        original.models.generate_content(model="m", contents="hi")
    assert (len(calls), len(server.requests)) == (2, 3)


def test_a_streamed_sheet_gives_its_xml_and_can_still_be_read(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    book.active["A1"] = 7
    book.active.merge_cells("A1:A2")
    book.save(tmp_path / "book.xlsx")
    streamed = openpyxl.load_workbook(tmp_path / "book.xlsx", read_only=True)
    with internals.sheet_xml(streamed.active) as xml:
        assert b'<mergeCell ref="A1:A2"' in xml.read()
    assert next(streamed.active.values) == (7,)
    streamed.close()
