"""`ek.contains` looks at the text that a value holds, not at how JSON spells it."""

import json
import random

import pytest

import evalkit as ek
from tests.support.rows import add_logs, ids


def as_go_writes(value):
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("<", "\\u003c").replace("&", "\\u0026")


def as_dotnet_writes(text):
    units = text.encode("utf-16-be").hex(" ", 2).upper().split()
    spelled = (
        chr(int(u, 16)) if "0061" <= u <= "007A" or u == "0020" else f"\\u{u}" for u in units
    )
    return f'["{"".join(spelled)}"]'


SHAPES = {
    "plain": lambda text: text,
    "conversation": lambda text: [{"role": "user", "content": text}],
    "key": lambda text: {text: 1},
    "ascii": lambda text: json.dumps({"content": text}),
    "go": lambda text: as_go_writes([text]),
    "php": lambda text: json.dumps([text]).replace("/", "\\/"),
    "dotnet": as_dotnet_writes,
    "cut short": lambda text: json.dumps({"content": text + " and more"})[:-6],
    "in prose": lambda text: f"The tool said {json.dumps({'name': text})}.",
    "arguments": lambda text: [{"arguments": json.dumps({"name": text})}],
    "thrice": lambda text: json.dumps([json.dumps([as_go_writes([text])])]),
}
TEXTS = [
    *('jane "jd" doe', "two\nlines\r\n\tend", "josé núñez", "山田", "ok 😀", "c:\\new\\x"),
    *("a/b <c> & d's", "\x00\x1b", ".*(", "ünï\n" * 130),
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("contains"))
    rows = [
        {"id": f"{number} {name}", "input": shape(text), "metadata": {"note": shape(text)}}
        for number, text in enumerate(TEXTS)
        for name, shape in SHAPES.items()
    ]
    add_logs(ws, *rows, {"id": "empty"})
    return ws


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(TEXTS)))
def test_a_text_is_found_in_every_spelling_and_nowhere_else(stored, number):
    wanted, holders = ek.contains(TEXTS[number]), sorted(f"{number} {name}" for name in SHAPES)
    assert ids(stored.logs.where(input=wanted)) == holders
    assert ids(stored.logs.where(metadata=wanted)) == holders
    assert ids(stored.logs.where(metadata={"note": wanted})) == holders
    assert len(stored.logs.where(input=ek.ne(wanted))) == len(stored.logs) - len(holders)


def test_an_escape_is_not_taken_for_the_letters_that_spell_it(ws):
    add_logs(ws, {"input": json.dumps(["It’s\nice"])}, {"input": "C:\\nice\\u2019"})
    for text in ("2019", "nice"):
        assert ids(ws.logs.where(input=ek.contains(text))) == ["log-1"]
    assert ids(ws.logs.where(input=ek.contains("\nice"))) == ["log-0"]


def test_a_piece_of_the_json_itself_is_found(ws):
    add_logs(ws, {"input": [{"role": "user", "content": "a\nb"}]}, {"input": "role user"})
    assert ids(ws.logs.where(input=ek.contains('role":"user"'))) == ["log-0"]
    assert ids(ws.logs.where(input=ek.contains("a\\nb"))) == ["log-0"]


def test_it_agrees_with_python_on_random_texts(ws):
    rng = random.Random(0)
    texts = ["".join(rng.choices("nu0e9é\\\n/😀", k=rng.randint(0, 8))) for _ in range(300)]
    shapes = [lambda text: text, lambda text: [text], lambda text: json.dumps([text])]
    add_logs(ws, *({"id": str(i), "input": rng.choice(shapes)(t)} for i, t in enumerate(texts)))
    for part in {text[1:4] for text in texts[:25]}:
        expected = sorted(str(index) for index, text in enumerate(texts) if part in text)
        found = ids(ws.logs.where(input=ek.contains(part)))
        # A text with a backslash may be a piece of the JSON, too.
        assert set(found) >= set(expected) if "\\" in part else found == expected, part
