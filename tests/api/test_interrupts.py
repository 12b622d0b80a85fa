"""Ctrl-C is a KeyboardInterrupt, wherever it lands."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas as pd
import pytest
from click.testing import CliRunner

import evalkit as ek
from evalkit import cli
from evalkit.importers import results as importing_results
from evalkit.store import listing
from evalkit.store.store import Store
from tests.support.rows import add_logs


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def interrupted_in_duckdb(*_, **__):
    """DuckDB turns the interrupt into an InvalidInputException."""
    with duckdb.connect(config={"threads": 1}) as db:
        db.create_function("ctrl_c", lambda number: ctrl_c(), ["bigint"], "bigint")
        db.execute("select ctrl_c(1)").fetchall()


def test_a_query_that_is_under_way(ws):
    ws.sql("select 1")
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        ws.sql("select sleep_ms(600)")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda ws: len(ws.logs),
        lambda ws: repr(ws),
        lambda ws: ws.executions,
        lambda ws: ws.logs.summary(),
        lambda ws: next(ws.logs.batches()),
        lambda ws: ws.logs.delete(),
        lambda ws: ws.logs.evaluate([ek.Contains("a")]),
        lambda ws: ws.import_logs([{"input": "a"}]),
        lambda ws: ws.evaluation("march", ws.logs),
        lambda ws: ws.execution().run([{"input": "a"}], target=lambda input: input),
        lambda ws: ws.check(),
        lambda ws: ek.open(ws.path + "-new"),
    ],
)
def test_any_public_call(ws, monkeypatch, call):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(listing.Listing, "update", interrupted_in_duckdb)
        call(ws)
    assert len(ws.logs) == 0


def test_an_import_is_not_tried_again(ws, monkeypatch):
    as_text, calls = importing_results.content_text, []

    def once(*given):
        calls.append(given)
        return ctrl_c() if len(calls) == 1 else as_text(*given)

    monkeypatch.setattr(importing_results, "content_text", once)
    with pytest.raises(KeyboardInterrupt):
        ws.import_results(pd.DataFrame({"input": [{"big": 1e30}], "output": ["a"]}))
    assert len(ws.results) == 0


def test_a_target_that_uses_duckdb_stops_the_run_and_stores_no_error(ws):
    with pytest.raises(KeyboardInterrupt):
        ws.execution().run([{"input": "a"}], target=lambda input: interrupted_in_duckdb())
    assert len(ws.history) == 0


def test_an_error_that_only_quotes_an_interrupt_stays_an_error(ws):
    add_logs(ws, {"error": "KeyboardInterrupt"})
    with pytest.raises(ek.InputError, match="KeyboardInterrupt"):
        ws.sql("select error::int from logs")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_that_comes_during_a_finalizer_is_not_dropped(ws, monkeypatch):
    fleeting = type("Fleeting", (), {"__del__": ctrl_c})
    monkeypatch.setattr(Store, "flush", lambda _: bool(fleeting()))
    with pytest.raises(KeyboardInterrupt):
        ws.flush()


def test_one_that_comes_as_a_block_starts_or_ends_leaves_no_lock_held(ws):
    def save(moment):
        moments = []

        def trace(frame, event, _):
            if (frame.f_code.co_name, event) in (("__enter__", "return"), ("__exit__", "call")):
                moments.append(frame)
                if len(moments) == moment:
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace

        sys.settrace(trace)
        try:
            ws.flush()
        finally:
            sys.settrace(None)
        return len(moments)

    ws.flush()
    kept = []  # As a notebook keeps the last error, and with it every frame.
    with ThreadPoolExecutor(1) as other_thread:
        for moment in itertools.count(1):
            try:
                assert save(moment) < moment, "The interrupt was lost."
                break
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)
            other_thread.submit(ws.flush).result(timeout=30)
    assert len(kept) > 5


def test_a_programs_own_handler_is_obeyed(ws, monkeypatch):
    heard = []
    earlier = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    try:
        results = ws.execution().run([{"input": "a"}], target=lambda input: ctrl_c() or "done")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (heard, results.df()["output"].tolist()) == ([True], ["done"])


def test_the_command_line_does_not_report_it_as_a_failed_check(ws, monkeypatch):
    monkeypatch.setattr(listing.Listing, "update", interrupted_in_duckdb)
    assert CliRunner().invoke(cli.main, ["check", ws.path]).exit_code == 130


def test_a_warning_points_at_the_users_line(ws):
    add_logs(ws, {"input": "a"}, {})
    with pytest.warns(UserWarning, match="1 of 2") as warnings:
        ws.logs.to_cases()
    assert warnings[0].filename == __file__
