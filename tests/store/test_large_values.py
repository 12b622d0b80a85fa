import json
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from evalkit.core.values import to_json
from evalkit.store import buffer

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
VALUES = st.recursive(
    LEAVES | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


def standard(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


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
    texts = [f"{n} é " * 30_000 for n in range(40)]
    with ws._store.lock():
        for n, text in enumerate(texts):
            ws._store.append(logs=[{"id": str(n), "input": text}])
    assert list(ws.logs.df()["input"]) == texts
    assert sum(path.stat().st_size for path in Path(ws.path).glob(".state/buffer.*")) < 1 << 20
