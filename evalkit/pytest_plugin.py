"""The pytest plugin: a `scenario` fixture, and a closing summary with the verdict.

pytest loads this file in every project that has evalkit installed. So it imports the rest of
evalkit, and touches the disk, only once a test asks for one of its fixtures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os.path import relpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import evalkit as ek
from evalkit.core.stamps import new_run_id

if TYPE_CHECKING:
    from evalkit.analysis.gate import Gate
    from evalkit.api.execution import Execution
    from evalkit.api.scenario import Scenario
    from evalkit.api.workspace import Workspace

_OPTIONS = {
    "workspace": "the workspace's folder (default: evals, under the root directory)",
    "execution": "the name for this session's results (default: Default)",
    "baseline": "an execution, or previous, to compare with; the session fails if check() does",
    "max_errors": "with a baseline: the share of the results that may be errors",
    "max_broken": "with a baseline: the most cases that may break on a metric",
}
# Each is a number, or METRIC=NUMBER as often as needed.
_BY_METRIC = {
    "tolerance": "with a baseline: the greatest loss that the comparison must rule out",
    "at_least": "with a baseline: the lowest pass rate or mean score",
}


@dataclass
class _Session:
    run: str = field(default_factory=new_run_id)
    # Where scenarios went, as (workspace, execution). Under xdist, each worker reports its own.
    used: set[tuple[str, str]] = field(default_factory=set)
    deselected: bool = False
    summaries: list[str] = field(default_factory=list)
    latest: "tuple[object, Workspace, Execution] | None" = None


_SESSION = pytest.StashKey[_Session]()
_FAILURE = pytest.StashKey[BaseException | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("evalkit")
    for name, text in _OPTIONS.items():
        group.addoption(f"--evalkit-{name.replace('_', '-')}", help=text)
        parser.addini(f"evalkit_{name}", text)
    for name, text in _BY_METRIC.items():
        flag = f"--evalkit-{name.replace('_', '-')}"
        group.addoption(flag, action="append", metavar="[METRIC=]NUMBER", help=text)
        parser.addini(f"evalkit_{name}", f"{text}, or a line of METRIC=NUMBER for each")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "evalkit(name, iteration, tags, caching_keys, label): options of the scenario"
    )
    session = config.stash[_SESSION] = _Session()
    session.run = getattr(config, "workerinput", {}).get("evalkit_run", session.run)
    _refuse_own_baseline(config, _option(config, "execution") or "Default")
    limits = ("max_errors", "max_broken", *_BY_METRIC)
    if typed := [name for name in limits if config.getoption(f"evalkit_{name}") is not None]:
        _gate(config)  # So that a mistake is reported before the tests have run.
        if _option(config, "baseline") is None:
            raise pytest.UsageError(
                f"--evalkit-{typed[0].replace('_', '-')} is checked against a baseline. Add "
                "--evalkit-baseline."
            )


@pytest.fixture(scope="session")
def evalkit_workspace(pytestconfig: pytest.Config) -> "Workspace":
    """The workspace that --evalkit-workspace names."""
    if typed := pytestconfig.getoption("evalkit_workspace"):
        return ek.open(pytestconfig.invocation_params.dir / typed)
    return ek.open(pytestconfig.rootpath / (pytestconfig.getini("evalkit_workspace") or "evals"))


@pytest.fixture(scope="session")
def evalkit_settings() -> dict[str, Any]:
    """Override this to return the arguments of `ws.execution`, such as evaluators and judge."""
    return {}


@pytest.fixture
def scenario(
    request: pytest.FixtureRequest, evalkit_workspace: "Workspace", evalkit_settings: dict[str, Any]
) -> Iterator["Scenario"]:
    """An evalkit scenario named after the test. If the test raises, its result is an error."""
    execution = _execution(request.config, evalkit_workspace, evalkit_settings)
    options = {"name": scenario_name(request.node.nodeid)}
    for marker in reversed(list(request.node.iter_markers("evalkit"))):
        options |= dict(zip(("name", "iteration"), marker.args, strict=False)) | marker.kwargs
    request.node.stash[_FAILURE] = None
    opened = execution.scenario(**options).__enter__()  # type: ignore[arg-type]
    yield opened
    failure = request.node.stash[_FAILURE]
    opened.__exit__(type(failure), failure, None)


def scenario_name(node_id: str) -> str:
    """A test's id with dots between its parts: `tests.test_refunds.test_late[30 days]`."""
    path, _, test = node_id.partition("::")
    test, bracket, parameters = test.partition("[")
    parts = [*path.removesuffix(".py").split("/"), *test.split("::")]
    return ".".join(filter(None, parts)) + bracket + parameters


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    # A fixture is not told how its test ended.
    if _FAILURE in item.stash and call.excinfo is not None and call.when != "teardown":
        error = call.excinfo.value
        is_failure = isinstance(error, pytest.fail.Exception)
        item.stash[_FAILURE] = AssertionError(str(error)) if is_failure else error


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    if items and (config := getattr(items[0], "config", None)):
        config.stash[_SESSION].deselected = True


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["evalkit_run"] = node.config.stash[_SESSION].run


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    state, reported = node.config.stash[_SESSION], getattr(node, "workeroutput", {})
    state.used.update(map(tuple, reported.get("evalkit_used", ())))
    state.deselected |= reported.get("evalkit_deselected", True)  # A crashed worker says nothing.


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    config, state = session.config, session.config.stash[_SESSION]
    if hasattr(config, "workeroutput"):
        config.workeroutput["evalkit_used"] = sorted(state.used)
        config.workeroutput["evalkit_deselected"] = state.deselected
        return
    verdicts = [_conclude(session, path, name) for path, name in sorted(state.used)]
    # Asked for on the command line, a gate that measured nothing must not pass.
    if not verdicts and config.getoption("evalkit_baseline") and not config.option.collectonly:
        state.summaries.append("Check failed: no test used the scenario fixture.")
        verdicts.append(False)
    if not all(verdicts) and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(
    terminalreporter: "pytest.TerminalReporter", config: pytest.Config
) -> None:
    if summaries := config.stash[_SESSION].summaries:
        terminalreporter.section("evalkit")
        terminalreporter.line("\n\n".join(summaries))


def _option(config: pytest.Config, name: str) -> Any:
    typed = config.getoption(f"evalkit_{name}")
    return (config.getini(f"evalkit_{name}") or None) if typed is None else typed


def _gate(config: pytest.Config) -> "Gate":
    from evalkit.api.gate import gate_of

    def texts(name: str) -> list[str]:
        given = _option(config, name) or []
        return list(filter(str.strip, given.splitlines())) if isinstance(given, str) else given

    errors, broken = _option(config, "max_errors"), _option(config, "max_broken")
    try:
        return gate_of(texts("tolerance"), errors, broken, texts("at_least"))
    except ek.InputError as error:
        raise pytest.UsageError(str(error)) from None


def _refuse_own_baseline(config: pytest.Config, execution: str) -> None:
    if config.getoption("evalkit_baseline") == execution:
        raise pytest.UsageError(
            "This session would replace the results that it is to be compared with. Give "
            "--evalkit-execution a name other than the baseline's."
        )


def _execution(config: pytest.Config, ws: "Workspace", settings: dict[str, Any]) -> "Execution":
    """The execution for these settings, which tests share for as long as they stay the same."""
    state = config.stash[_SESSION]
    if state.latest is None or state.latest[0] is not settings or state.latest[1] is not ws:
        name = _option(config, "execution") or settings.get("name", "Default")
        _refuse_own_baseline(config, name)
        execution = ws.execution(**{**settings, "name": name})
        execution._by_hand.id = state.run
        state.used.add((ws.path, name))
        state.latest = settings, ws, execution
    return state.latest[2]


def _covered(session: pytest.Session) -> tuple[str, ...]:
    """How the names begin of the scenarios that this session ran in full, if there are any."""
    config = session.config
    ran_to_end = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    filtered = config.stash[_SESSION].deselected or config.getoption("lf", False)
    if filtered or session.shouldfail or not ran_to_end or any("::" in a for a in config.args):
        return ()
    here = config.invocation_params.dir
    paths = [Path(relpath(here / arg, config.rootpath)).as_posix() for arg in config.args]
    if "." in paths or config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        return ("",)
    return tuple(f"{scenario_name(path)}." for path in paths)


def _conclude(session: pytest.Session, path: str, execution: str) -> bool:
    """Add an execution's summary, and its comparison if there is a baseline. False if it fails."""
    from evalkit.api.gate import conclude
    from evalkit.runs.execution import make_whole

    config, ws = session.config, ek.open(path)
    state = config.stash[_SESSION]
    if gone := make_whole(ws._store, execution, state.run, _covered(session)):
        state.summaries.append(
            f"Scenarios of {execution!r} that no test runs any more: {gone:,}. "
            "Their results are now in ws.history only."
        )
    baseline = _option(config, "baseline")
    text, passed = conclude(
        ws,
        execution,
        state.run,
        # A baseline from the configuration file also meets the session that records it.
        None if baseline == execution else baseline,
        _gate(config),
    )
    state.summaries.append(text)
    return passed
