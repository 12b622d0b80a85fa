import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import evalkit as ek

pytest_plugins = ["tests.support.browser", "tests.support.local_model"]

SHARED = Path(__file__).parents[2] / "shared" / "data"
NO_DATA = "the public data sets are not at"

# A shell ignores SIGINT in what it starts in the background, and some tests interrupt a run.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Waiting for the disk matters only in a power cut, which no test makes, and is a tenth of the time.
os.fsync = lambda descriptor: None

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def ws(tmp_path):
    return ek.open(tmp_path / "evals")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets, which is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"{NO_DATA} {SHARED}")
    return SHARED


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests wait a good deal for the disk."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_addoption(parser):
    parser.addoption("--skip-slow", action="store_true", help="Skip the tests that take seconds.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skip-slow") and not os.environ.get("EVALKIT_NO_SKIP"):
        for item in items:
            if any(
                map(item.get_closest_marker, ("slow", "browser", "framework", "model", "server"))
            ):
                item.add_marker(pytest.mark.skip("it is slow: `make test-all` and CI run it"))


def pytest_collection_finish():
    gc.freeze()  # Or every collection would walk all the libraries that the tests import.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    # A plain clone lacks the public data. Only the project's own CI must have it.
    is_excused = NO_DATA in str(report.longrepr) and not os.environ.get("CI")
    if report.skipped and os.environ.get("EVALKIT_NO_SKIP") and not is_excused:
        report.outcome = "failed"
        report.longrepr = f"EVALKIT_NO_SKIP is set, but this was skipped: {report.longrepr}"
    return report
