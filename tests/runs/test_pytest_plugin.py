import subprocess
import sys
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.pytest_plugin import scenario_name
from tests.support.running import rows

ROOT = Path(__file__).parents[2]
PLUGIN = ["-p", "evalkit.pytest_plugin", "-p", "no:cacheprovider", "--import-mode=importlib"]
HEADER = """
import os, pytest, evalkit as ek

@pytest.fixture(scope="session")
def evalkit_settings():
    return {"evaluators": [ek.ExactMatch()], "tags": ["ci"]}
"""
SUITE = """
@pytest.mark.parametrize("n", range(12))
def test_sums(scenario, n):
    scenario.evaluate(input=n, output=n + int(os.environ.get("BUG", 0)), expected=n)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "pytest.ini").touch()
    yield tmp_path / "test_app.py"
    sys.modules.pop("test_app", None)


def session(capsys, *options):
    return pytest.main([*PLUGIN, *options]), capsys.readouterr().out


@pytest.mark.slow
def test_each_way_that_a_test_can_end(ws, project, capsys):
    tests = """
def test_right(scenario):
    scenario.evaluate(output="a", expected="a").check()

def test_wrong(scenario):
    assert scenario.evaluate(output="b", expected="a")

def test_crash(scenario):
    raise KeyError("index")

def test_gave_up(scenario):
    pytest.fail("no answer")

def test_skipped(scenario):
    pytest.skip("later")

@pytest.mark.evalkit("named", iteration=2, tags=["slow"])
def test_marked(scenario):
    scenario.evaluate(output="a", expected="a")
"""
    project.write_text(HEADER + tests)
    code, printed = session(capsys, "--strict-markers")

    assert code == pytest.ExitCode.TESTS_FAILED
    results = rows(ws.results)
    assert [(row["scenario"], row["exact_match"], row["error"]) for row in results] == [
        ("named", 1, None),
        ("test_app.test_crash", None, "KeyError: 'index'"),
        ("test_app.test_gave_up", None, "AssertionError: no answer"),
        ("test_app.test_right", 1, None),
        ("test_app.test_wrong", 0, None),
    ]
    assert (results[0]["iteration"], results[0]["tags"]) == (2, ["ci", "slow"])
    assert "40.0%" in printed.partition("= evalkit =")[2]


@pytest.mark.slow
def test_the_baseline_gates_the_session(project, capsys, monkeypatch):
    project.write_text(HEADER + SUITE)
    gate = ["--evalkit-workspace=w", "--evalkit-execution=pr", "--evalkit-baseline=main"]

    def verdict(*options):
        code, printed = session(capsys, *gate, *options)
        return code, printed.partition("= evalkit =")[2]

    code, printed = verdict()
    assert (code, "'main' has no results" in printed) == (1, True)
    assert session(capsys, gate[0], "--evalkit-execution=main", "-oevalkit_baseline=main")[0] == 0
    code, printed = verdict()
    assert (code, "Check passed." in printed) == (0, True)
    assert verdict("--evalkit-tolerance=0.01")[0] == 1
    code, printed = verdict("--evalkit-tolerance=2")  # No rate can lose so much.
    assert (code, "Check failed" in printed) == (1, True)
    # The results that the last session left behind must not stand in for the missing tests.
    assert verdict("-k", "1")[0] == 1
    monkeypatch.setenv("BUG", "1")
    code, printed = verdict()
    assert (code, "pr is worse than main" in printed) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ([], ["b", "renamed"]),
        (["test_app.py"], ["b", "renamed"]),
        (["-k", "test_b"], ["b", "old"]),
        (["test_app.py::test_b"], ["b", "old"]),
    ],
)
def test_only_a_full_session_drops_the_tests_that_are_gone(ws, project, capsys, options, kept):
    main = ws.execution("main", [ek.ExactMatch()])
    for name in ("old", "b"):
        main.scenario(f"test_app.test_{name}").evaluate(output=1, expected=1)
    test = "\ndef test_{}(scenario): scenario.evaluate(output=1, expected=1)"
    project.write_text(HEADER + test.format("renamed") + test.format("b"))

    assert session(capsys, "--evalkit-execution=main", *options)[0] == 0

    assert [row["scenario"] for row in rows(ws.results)] == [f"test_app.test_{n}" for n in kept]
    if not options:
        assert session(capsys, "--evalkit-execution=pr", "--evalkit-baseline=main")[0] == 0


@pytest.mark.slow
def test_a_session_on_one_file_keeps_the_results_of_the_others(ws, project, capsys):
    main = ws.execution()
    for name in ("test_app.test_sums[0]", "test_other.test_a"):
        main.scenario(name).evaluate(output=1)
    project.write_text(HEADER + SUITE)
    session(capsys, "test_app.py")
    assert len(ws.results) == 13


@pytest.mark.slow
def test_a_gate_that_could_not_fail_is_refused(project, capsys):
    project.write_text("def test_plain(): pass")
    assert session(capsys, "--evalkit-baseline=Default")[0] == pytest.ExitCode.USAGE_ERROR
    code, printed = session(capsys, "--evalkit-baseline=main")
    assert (code, "no test used the scenario fixture" in printed) == (1, True)


@pytest.mark.slow
def test_a_session_that_its_settings_name_as_the_baseline_is_refused(ws, project, capsys):
    project.write_text(
        "import pytest\n"
        "@pytest.fixture\n"
        "def evalkit_settings(): return {'name': 'main'}\n"
        "def test_a(scenario): scenario.evaluate(output=1)"
    )
    code, printed = session(capsys, "--evalkit-baseline=main")
    assert (code, "would replace the results" in printed, len(ws.history)) == (1, True, 0)


@pytest.mark.slow
def test_xdist_workers_make_one_execution_with_one_verdict(ws, project, monkeypatch):
    main = ws.execution("main", [ek.ExactMatch()])
    for n in range(12):
        main.scenario(f"test_app.test_sums[{n}]").evaluate(input=n, output=n, expected=n)
    project.write_text(HEADER + SUITE)
    monkeypatch.setenv("BUG", "1")

    command = [sys.executable, "-m", "pytest", *PLUGIN, "-p", "xdist.plugin", "-n", "2"]
    done = subprocess.run([*command, "--evalkit-baseline=main"], capture_output=True, text=True)

    assert (done.returncode, "12 passed" in done.stdout) == (1, True)
    assert done.stdout.count("Check failed") == 1
    results = ws.results.where(execution="Default").df()
    assert (len(results), results["run"].nunique()) == (12, 1)


def test_it_does_nothing_in_a_project_that_does_not_use_it(project):
    project.write_text(
        "import sys\n"
        "def test_light(): assert not {'pandas', 'duckdb', 'pyarrow', 'numpy'} & set(sys.modules)"
    )
    command = [sys.executable, "-B", "-m", "pytest", "-q", *PLUGIN]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "evalkit" not in done.stdout
    assert {path.name for path in project.parent.iterdir()} == {"pytest.ini", "test_app.py"}


def test_a_scenario_is_named_after_its_test():
    name = scenario_name("tests/shop/test_a.py::TestLate::test_b[a/b::c.py]")
    assert name == "tests.shop.test_a.TestLate.test_b[a/b::c.py]"


@pytest.mark.slow
def test_the_limits_of_check_are_options(ws, project, capsys, monkeypatch):
    project.write_text(
        HEADER + SUITE.replace('int(os.environ.get("BUG", 0))', '(n < int(os.environ["BUG"]))')
    )
    monkeypatch.setenv("BUG", "0")
    session(capsys, "--evalkit-execution=monday")
    monkeypatch.setenv("BUG", "2")
    nightly = ("--evalkit-execution=tuesday", "--evalkit-baseline=previous")

    code, printed = session(capsys, *nightly, "--evalkit-max-broken=2", "--evalkit-max-errors=0.1")
    assert code == pytest.ExitCode.OK
    assert "is not ruled out for tuesday" in printed
    Path("pytest.ini").write_text("[pytest]\nevalkit_at_least =\n  exact_match=0.9\n")
    code, printed = session(capsys, *nightly, "--evalkit-max-broken=1")
    assert code == pytest.ExitCode.TESTS_FAILED
    assert "max_broken is 1" in printed
    assert "at_least asks for 0.9" in printed
    assert session(capsys, "--evalkit-at-least=0.9")[0] == pytest.ExitCode.USAGE_ERROR
