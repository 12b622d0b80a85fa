"""`metrics.evaluator` changes with whatever can change a score, and with nothing else."""

import importlib.util
import itertools
import os
import runpy
import subprocess
import sys

import pydantic
import pytest

import evalkit as ek
from evalkit.evaluators import identity
from evalkit.evaluators.identity import identify
from evalkit.evaluators.protocol import as_evaluator
from tests.support.scoring import results_of

SOURCE = """
import re
LIMIT = 200
BANNED = {"sorry", "alas", "oops"}
seen = []

def words(text):
    return re.findall(r"\\w+", text)

def brief(output, slack=0):
    seen.append(output)
    return len(words(output)) < LIMIT + slack and not BANNED & {f"{w:>1}" for w in words(output)}
"""
_numbers = itertools.count()


def identity_of(evaluator, judge=None):
    return identify(as_evaluator(evaluator), judge, None)


@pytest.fixture
def define(tmp_path):
    def defined(source):
        path = tmp_path / f"cell_{next(_numbers)}.py"
        path.write_text(source)
        return identity_of(runpy.run_path(str(path))["brief"])

    return defined


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "    seen.append(output)",
            '    """Is it brief?"""\n\n    seen.append( output )  # Log it.',
        ),
        ("(output, slack=0):", "(\n    output: str,\n    slack: int = 0,\n) -> bool:"),
        ("import re", "import re\n\n\nUNUSED = 1"),
        ("seen = []", "seen = ['an earlier call']"),
        ("def brief", "import evalkit as ek\n@ek.evaluator\ndef brief"),
    ],
)
def test_layout_and_bookkeeping_do_not_count(define, old, new):
    assert old in SOURCE
    assert define(SOURCE.replace(old, new)) == define(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("< LIMIT", "<= LIMIT"), ("200", "100"), ('"alas", ', ""), ("\\w+", "\\S+"), ("=0", "=1")],
)
def test_code_constants_and_helpers_count(define, old, new):
    assert old in SOURCE
    assert define(SOURCE.replace(old, new)) != define(SOURCE)


OBJECTS = """
import types
API_KEY = "sk-1"
SECRET_WORDS = ["hunter2"]

class Rules:
    margin = 5
    def __init__(self):
        self.limit, self.unread, self.calls = 200, "a", 0
    def count(self):
        self.calls += 1
    @staticmethod
    def size(text):
        return len(text)

rules, style = Rules(), types.SimpleNamespace(end=".")

def has_password(text):
    return "pwd" in text

def brief(output):
    rules.count()
    leaks = API_KEY in output or output in SECRET_WORDS or has_password(output)
    fits = Rules.size(output) < rules.limit + rules.margin
    return rules.calls and fits and output.endswith(style.end) and not leaks
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("hunter2", "hunter3", True),
        ('"pwd"', '"pass"', True),
        ("200", "100", True),
        ("margin = 5", "margin = 6", True),
        ("len(text)", "len(text.split())", True),
        ('end="."', 'end="!"', True),
        ("sk-1", "sk-2", False),
        ('"a", 0', '"b", 7', False),
    ],
)
def test_what_is_read_of_objects_counts_and_a_key_does_not(define, old, new, counts):
    assert old in OBJECTS
    assert (define(OBJECTS.replace(old, new)) != define(OBJECTS)) == counts


@pytest.mark.slow
def test_it_is_the_same_in_another_process_and_python(define, tmp_path):
    (tmp_path / "checks.py").write_text(SOURCE)
    script = (
        "import evalkit as ek, runpy, sys; from evalkit.evaluators.identity import identify; "
        "print(identify(ek.evaluator(runpy.run_path(sys.argv[1])['brief']), None, None))"
    )
    command = [sys.executable, "-c", script, tmp_path / "checks.py"]
    other = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    # Pinned, since a change would part every user's stored scores from their new ones.
    assert other.strip() == define(SOURCE) == "brief()#4cf59f05b39f"


def test_lambdas_on_one_line_and_closures_are_told_apart():
    def under(limit):
        return ek.evaluator(lambda output: len(output) < limit, name="m")

    pair = [lambda output: output < 1, lambda output: output < 2]
    assert len({identity_of(ek.evaluator(each, name="m")) for each in pair}) == 2
    assert identity_of(under(1)) == identity_of(under(1)) != identity_of(under(2))


def test_a_function_without_source_is_known_by_its_bytecode():
    def typed(body):
        return identity_of(ek.evaluator(eval(f"lambda output: {body}"), name="m"))

    assert typed("output < 1") == typed("output  <  1  # same") != typed("output < 2")


def test_an_object_counts_by_its_settings_and_not_its_tally():
    class Under:
        def __init__(self, limit):
            self.limit, self.calls = limit, 0

        def __call__(self, output):
            self.calls += 1
            return output < self.limit

    used = Under(1)
    used(0)
    assert identity_of(used) == identity_of(Under(1)) != identity_of(Under(2))


def test_a_subclass_does_not_show_its_key():
    class Hosted(ek.Evaluator):
        def __init__(self, token, limit):
            self.token, self.limit = token, limit

        def __call__(self, output):
            return output < self.limit

    assert identity_of(Hosted("sk-secret", 3)).startswith("hosted(limit=3)#")


def test_settings_and_the_judge_count_but_not_its_key():
    assert identity_of(ek.ExactMatch(ignore_case=True)).startswith("exact_match(ignore_case=True)#")
    assert identity_of(ek.Bleu(threshold=0.5)) == identity_of(ek.Bleu())
    assert identity_of(ek.Rubric("x" * 99 + "a")) != identity_of(ek.Rubric("x" * 99 + "b"))
    judges = [{"api_key": "sk-secret"}, {"api_key": "other"}, {"temperature": 1}]
    first, second, third = (identity_of(ek.Truth(), ek.Model("j", **given)) for given in judges)
    assert first == second != third
    assert "secret" not in first


def test_two_versions_of_an_evaluator_are_not_compared(ws):
    for execution, text in [("old", "a"), ("new", "b")]:
        results_of(ws, [{"output": "a"}], execution=execution).evaluate([ek.Contains(text)])
    with pytest.raises(ek.InputError, match=r"contains\(text='b'\)"):
        ws.results.compare(by="execution")


def test_the_fields_of_a_pydantic_model_count(define):
    source = """
import pydantic
class Reply(pydantic.BaseModel):
    text: str = pydantic.Field(max_length=200)

def brief(output):
    return bool(Reply.model_validate_json(output))
"""
    assert define(source) == define(source) != define(source.replace("200", "100"))


@pytest.mark.parametrize(
    ("data", "use"),
    [
        ("pd.DataFrame({'a': ['x'] * 99 + ['y200'], 'b': 1})", "output in data['a'].tolist()"),
        ("pd.DataFrame({'a': [[200], [1]]})", "data.a"),
        ("pd.DataFrame({'a200': [1]})", "data"),
        ("pd.Series([1], index=['200'])", "data[output]"),
        ("np.array([0] * 5000 + [200] + [0] * 5000)", "data.sum()"),
        ("{'gold': [np.array(['200'])]}", "data"),
        ("pa.table({'a': [200]})", "data"),
        ("sparse.csr_array([[0, 200]])", "data @ output"),
        ("collections.deque([200])", "output in data"),
        ("types.MappingProxyType({'a': 200})", "data[output]"),
        ("fractions.Fraction(1, 200)", "output < data"),
        ("pathlib.Path('gold-200.txt')", "data.read_text()"),
        ("[Rule(200)]", "all(rule.holds(output) for rule in data)"),
        ("Rule(pd.DataFrame({'a': [200]}))", "data.holds(output)"),
        ("Rule(200)", "helper(data)"),
        ("Rule(200)", "output in data"),
        ("Rule(Rule(200))", "data.limit.limit"),
        ("Settings(200)", "dataclasses.asdict(data)"),
        ("Slotted(200)", "data.limit"),
    ],
)
def test_data_counts_by_its_content(define, data, use):
    source = f"""
import collections, dataclasses, fractions, pathlib, time, types
import numpy as np, pandas as pd, pyarrow as pa
from scipy import sparse

class Rule:
    def __init__(self, limit):
        self.limit = limit
        self.started = time.perf_counter()
    def holds(self, text):
        return self.started and text in self.limit
    def __contains__(self, text):
        return text in self.limit

Settings = dataclasses.make_dataclass("Settings", ["limit"], namespace={{"__module__": __name__}})
Slotted = dataclasses.make_dataclass(
    "Slotted", ["limit"], slots=True, namespace={{"__module__": __name__}}
)
data = {data}

def helper(rule):
    return rule.limit

def brief(output):
    return {use}
"""
    assert define(source) == define(source) != define(source.replace("200", "100"))


PLUGIN = """
import functools
import evalkit as ek
SLACK = 5
_cache = {}

def remember(text):
    _cache[text] = len(text)

def size(text):
    return _cache.get(text) or len(text.strip())

def is_brief(output):
    remember(output)
    return size(output) < 200 + SLACK

class Base:
    margin = 7
    def fits(self, output):
        return is_brief(output[self.margin:])

class Plain(Base):
    def __init__(self, limit=3):
        self.limit = limit
    @functools.cached_property
    def end(self):
        return "."
    def __call__(self, output):
        return self.fits(output * self.limit + self.end)
    def fits(self, output):
        return super().fits(output)

class Brief(Plain, ek.Evaluator):
    pass
"""


@pytest.mark.parametrize(
    "use",
    [
        "brief = plugin.is_brief",
        "brief = plugin.Brief()",
        "brief = plugin.Plain()",
        "brief = plugin.Plain().fits",
        "def brief(output): return plugin.is_brief(output)",
        "check = plugin.Plain()\ndef brief(output): return check(output)",
        "def brief(output): return plugin.Plain()(output)",
        "class Mine(plugin.Brief): pass\nbrief = Mine()",
    ],
)
@pytest.mark.parametrize("installed", [True, False])
def test_an_edit_to_a_package_counts(tmp_path, monkeypatch, use, installed):
    if installed:
        libraries = (*identity._LIBRARIES, str(tmp_path / "site"))
        monkeypatch.setattr(identity, "_LIBRARIES", libraries)
    (tmp_path / "use.py").write_text(f"import plugin\n{use}")

    def with_package(source):
        path = tmp_path / f"site-{next(_numbers)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("plugin", path)
        monkeypatch.setitem(sys.modules, "plugin", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["plugin"])
        brief = runpy.run_path(str(tmp_path / "use.py"))["brief"]
        before = identity_of(brief)
        brief("Some text")
        assert not installed or identity_of(brief) == before
        return before

    original = with_package(PLUGIN)
    assert with_package(f"# A comment.\n{PLUGIN}\ndef unused(): pass") == original
    edits = [("200", "100"), ("SLACK = 5", "SLACK = 6"), (".strip()", "")]
    if "is_brief" not in use:
        edits += [("margin = 7", "margin = 8"), ("limit=3", "limit=4")]
    for old, new in edits:
        assert with_package(PLUGIN.replace(old, new)) != original, old


def test_a_models_validators_count():
    def schema(limit):
        class Reply(pydantic.BaseModel):
            text: str

            @pydantic.field_validator("text")
            @classmethod
            def is_brief(cls, text):
                assert len(text) < limit

        return identity_of(ek.JsonSchema(Reply))

    assert schema(1) == schema(1) != schema(2)
