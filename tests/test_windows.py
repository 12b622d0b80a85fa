"""What Windows does differently. Elsewhere its refusals are imitated; scripts/wine.sh runs them."""

import _thread
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import evalkit as ek
from evalkit.store import folder
from tests.support.openai_server import OpenAIServer
from tests.support.rows import add_logs


@pytest.fixture
def open_files_stay(monkeypatch):
    """Refuse to remove or replace a file that this process has open."""
    if os.name == "nt":
        return

    def refusing(change):
        def checked(*paths, dir_fd=None, **options):
            base = Path(f"/proc/self/fd/{dir_fd}" if dir_fd else "").resolve()
            held = {file.path for file in psutil.Process().open_files()}
            if held & {str(base / path) for path in paths}:
                error = PermissionError(13, "The file is in use")
                error.winerror = 32
                raise error
            return change(*paths, **options, **{"dir_fd": dir_fd} if dir_fd else {})

        return checked

    for name in ("unlink", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def log_files(ws):
    return set(Path(ws.path, "logs").glob("part-*-*.parquet"))


def test_jupyters_stop_button_ends_a_run(ws):
    calls = []

    def answer(request):
        calls.append(request)
        if request.number == 4:
            _thread.interrupt_main()  # As ipykernel does on Windows. It wakes no waiting thread.
        time.sleep(0.05)

    cases = [{"input": str(number)} for number in range(80)]
    with OpenAIServer(answer) as server, pytest.raises(KeyboardInterrupt):
        ws.execution().run(cases, models=[ek.Model("m", base_url=server.url)], concurrency=2)
    assert len(calls) < 60


def test_a_file_that_a_reader_has_open_does_not_hold_up_a_merge(ws, open_files_stay):
    add_logs(ws, {})
    ws.flush()
    [first] = log_files(ws)
    with first.open("rb"):
        for _ in range(16):
            add_logs(ws, {})
        assert len(ws.logs) == 17
        assert first.exists()
    assert len(ws.logs) == 17
    assert not first.exists()
    ws.check()


def test_a_deletion_says_so_if_an_open_file_still_holds_the_rows(ws, open_files_stay, monkeypatch):
    monkeypatch.setattr(folder, "_IN_USE_SECONDS", 0.05)
    add_logs(ws, {"input": "private"}, {"input": "public"})
    ws.flush()
    [holder] = log_files(ws)
    with holder.open("rb"):
        with pytest.raises(ek.WorkspaceError, match=f"{holder.name} still holds them"):
            ws.logs.where(input="private").delete()
        assert ws.logs.df()["input"].tolist() == ["public"]
    assert len(ws.logs) == 1
    assert not holder.exists()


def test_a_document_is_replaced_once_its_reader_is_done(ws, open_files_stay):
    ws.logs.where(model="old").save("mine")
    [document] = Path(ws.path, "datasets").iterdir()
    threading.Timer(0.2, document.open("rb").close).start()
    ws.logs.where(model="new").save("mine")
    assert "new" in ws.datasets["mine"].filter


def test_a_closed_workspace_can_be_removed(tmp_path, open_files_stay):
    with OpenAIServer() as server, ek.open(tmp_path / "evals") as ws:
        ws.execution().run([{"input": "hi"}], models=[ek.Model("m", base_url=server.url)])
    shutil.rmtree(ws.path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_command_line_relies_on_no_default_encoding(tmp_path):
    strict = [sys.executable, "-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    done = subprocess.run(
        [*strict, "-m", "evalkit", "demo", tmp_path / "démo [1] & 'más'"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert "is better than" in done.stdout
    assert str(Path(ek.__file__).parent) not in done.stderr
    assert str(Path(ek.__file__).parent) not in done.stderr
