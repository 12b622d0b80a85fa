"""Files: stored once by their hash, shown to models as files, and gone when their rows are."""

import base64
import hashlib
import io
import random
from pathlib import Path

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import evalkit as ek
from evalkit.core.files import to_inline, to_references
from evalkit.core.values import to_json
from tests.support.calls import logged


def png(seed):
    buffer = io.BytesIO()
    Image.frombytes("L", (300, 300), random.Random(seed).randbytes(90_000)).save(buffer, "PNG")
    return buffer.getvalue()


SCAN, OTHER = png(0), png(1)
SCAN_64 = base64.b64encode(SCAN).decode()
URL = f"data:image/png;base64,{SCAN_64}"


def stored(ws):
    ws.flush()
    return {path.name: path.read_bytes() for path in Path(ws.path).glob("files/*")}


def by_hash(*contents):
    return {hashlib.sha256(content).hexdigest(): content for content in contents}


def images(request):
    return [p["image_url"]["url"] for p in request.messages[-1]["content"] if "image_url" in p]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["file", "path", "url"])
def test_a_model_and_its_judge_get_the_image_which_is_stored_once(ws, server, tmp_path, form):
    (path := tmp_path / "scan.png").write_bytes(SCAN)
    part = {"type": "image_url", "image_url": {"url": URL}}
    input = ["Read this.", {"file": ek.File(path), "path": path, "url": part}[form]]
    server.script = lambda request: {"reason": "r", "score": 5} if request.system else "118"
    build = ws.execution("e", [ek.Rubric("It is read rightly.")], judge=server.model())
    results = build.run([{"scenario": "a", "input": input}], models=[server.model()])

    asked, judged = server.requests
    assert images(asked) == images(judged) == [URL]
    assert len(to_json(judged.body)) < len(URL) + 3000
    assert stored(ws) == by_hash(SCAN)
    assert sum(path.stat().st_size for path in Path(ws.path).glob("*/part-*")) < len(SCAN)

    results.evaluate([ek.Rubric("It is read rightly.")], judge=server.model())
    assert len(server.requests) == 2  # The stored row asks the very same.
    again = ws.execution("again").run(results.to_cases(), models=[server.model()])
    assert logged(ws)[-1]["cached"]
    if form != "path":
        assert again.df()["case_version"][0] == results.df()["case_version"][0]


def test_base64_in_a_logged_request_becomes_a_file(ws, server):
    claude = ws.client(anthropic.Anthropic(base_url=server.root, api_key="k"))
    source = {"type": "base64", "media_type": "image/png", "data": SCAN_64}
    for _ in range(2):
        content = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
        claude.messages.create(
            model="m", max_tokens=9, messages=[{"role": "user", "content": content}]
        )
    log = logged(ws)[0]
    assert log["input"][0]["content"][0]["image_url"]["url"].data == SCAN
    assert SCAN_64[:100] not in log["request"]
    assert stored(ws) == by_hash(SCAN)


@pytest.mark.slow
def test_files_follow_their_rows_through_merge_check_and_delete(ws, tmp_path):
    cases = [
        {"scenario": n, "input": ek.File(d)}
        for n, d in zip("abc", (SCAN, SCAN, OTHER), strict=True)
    ]
    ws.execution("e").run(cases, target=lambda input: input.media_type)
    del cases
    copy = ek.open(tmp_path / "copy")
    copy.merge(ws.path)
    assert stored(copy) == by_hash(SCAN, OTHER)
    assert copy.results.where(scenario="c").df()["input"][0].data == OTHER

    assert ws.results.where(scenario="a").delete().files == 0
    assert ws.results.where(scenario="b").delete().files == 1
    assert stored(ws) == by_hash(OTHER)
    everything = b"".join(p.read_bytes() for p in Path(ws.path).rglob("*") if p.is_file())
    assert SCAN_64[500:600].encode() not in everything
    ws.check()
    next(Path(ws.path).glob("files/*")).write_bytes(b"cut")
    with pytest.raises(ek.WorkspaceError, match="missing or damaged"):
        ws.check()


def test_a_data_url_amid_words_stays_text(ws):
    page = f'<img src="{URL}">'
    results = ws.execution("e").run([{"input": {"page": page}}], target=lambda: page)
    assert results.df()[["input", "output"]].values.tolist() == [[{"page": page}, page]]
    assert not stored(ws)


texts = st.sampled_from([URL[:122], SCAN_64[:200], "data:", 'say "' + URL[:122] + '"']) | st.text()
keys = st.sampled_from(["data", "url", "bytes", "signature"])
values = st.recursive(texts, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))


@given(st.dictionaries(st.sampled_from(["url", "image"]), values))
def test_no_byte_is_lost_to_a_reference(value):
    text = to_json(value)
    stored_text, _files = to_references(text, is_json=True)
    bare = text.replace('"data":"data:image/png;base64,', '"data":"')
    assert to_inline(stored_text) == bare.replace('"bytes":"data:image/png;base64,', '"bytes":"')
