import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.values import to_json
from evalkit.store import buffer, parts
from tests.support.leaks import holders

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
VALUES = st.recursive(
    LEAVES | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


def standard(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@pytest.mark.slow
@given(VALUES)
def test_json_is_the_standard_librarys_to_the_byte(value):
    assert to_json(value) == standard(value)


def test_so_it_is_at_the_edges():
    numbers = [sign * 1.5 * 10.0**power for power in range(-20, 20) for sign in (1, -1)]
    edges = [1e-4, 1e16, 9999999999999998.0, -0.0, 10**30, "".join(map(chr, range(0x3000)))]
    for value in (*numbers, *edges):
        assert to_json([value]) == standard([value])
    assert to_json(["a\ud800"]) == '["a\ufffd"]'


def test_a_backlog_arrives_in_order_and_its_disk_is_given_back(ws, monkeypatch):
    monkeypatch.setattr(buffer, "_CLAIM_BYTES", 3 << 20)
    monkeypatch.setattr(parts, "_GROUP_BYTES", 1 << 20)
    texts = [f"{n} é " * 30_000 for n in range(40)]
    with ws._store.lock():
        for n, text in enumerate(texts):
            ws._store.append(logs=[{"id": str(n), "input": text}])
    assert list(ws.logs.df()["input"]) == texts
    assert sum(path.stat().st_size for path in Path(ws.path).glob(".state/buffer.*")) < 1 << 20
    assert not list(Path(ws.path).glob(".state/long-rows/*"))


def copy_before_a_flush(ws, folder, rows):
    with ws._store.lock():
        for row in rows:
            ws._store.append(logs=[row])
        ws._store.buffer.database.close()
        return shutil.copytree(ws.path, folder)


@pytest.mark.parametrize("read_only", [False, True])
def test_long_rows_outlive_their_process(ws, tmp_path, read_only):
    texts = ["a" * 100_000, "b", "c" * 100_000]
    killed = copy_before_a_flush(ws, tmp_path / "killed", [{"id": t[0], "input": t} for t in texts])
    assert list(ek.open(killed, read_only=read_only).logs.df()["input"]) == texts


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("words", ["plain words ", 'a "quoted" \\ é💬\n\x00\x1f', "漢字。"])
def test_a_long_input_waits_once_and_is_stored_in_each_place(ws, tmp_path, words, read_only):
    text = words * 30_000
    turns = [
        {"role": "system", "content": text[:100]},
        {"role": "user", "content": f"Before {text} and after"},
        {"role": "user", "content": [{"type": "text", "text": text}]},
    ]
    rows = [{"id": "a", "input": text, "request": {"messages": turns}}]
    killed = copy_before_a_flush(ws, tmp_path / "killed", rows)
    [file] = killed.glob(".state/long-rows/*")
    assert file.stat().st_size < 1.1 * len(standard(text).encode())
    stored = ek.open(killed, read_only=read_only).sql("select input, request from logs")
    assert stored.values.tolist() == [[text, standard({"messages": turns})]]


def test_a_long_input_that_is_a_file_is_stored_as_one_in_each_place(ws):
    image = ek.File(b"\x89PNG\r\n\x1a\n" + bytes(100_000))
    ws._store.append(logs=[{"id": "a", "input": image.data_url(), "request": [image.data_url()]}])
    stored = ws.sql("select input, request from logs")
    assert stored.values.tolist() == [[image.reference, standard([image.reference])]]


@pytest.mark.parametrize("left", [None, 0, 5000, "zeros"])
def test_a_long_row_that_a_power_cut_took_blocks_no_other(ws, tmp_path, left):
    rows = [{"id": "long", "input": "a" * 100_000}, {"id": "short"}]
    [file] = (cut := copy_before_a_flush(ws, tmp_path / "cut", rows)).glob(".state/long-rows/*")
    whole = file.read_bytes()
    file.unlink()
    if left is not None:
        file.write_bytes(bytes(len(whole)) if left == "zeros" else whole[:left])
    assert list(ek.open(cut).logs.df()["id"]) == ["short"]


def test_deleting_removes_the_text_of_an_append_that_was_killed(ws):
    ws._store.append(logs=[{"id": "a", "input": "marker " * 20_000}])
    ws.flush()
    Path(ws.path, ".state", "long-rows", "2").write_text("marker")
    ws.logs.where(id="a").delete()
    assert holders(ws, "marker") == set()
