import os
import shutil

import pytest

import evalkit as ek
from tests.support import faults


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kills", "interrupts"])
def test_nothing_acknowledged_is_lost_or_doubled(tmp_path, fault):
    count = 100 if os.environ.get("CI") else 8
    outcome = faults.run(tmp_path, fault, count)
    assert sum(outcome["faults"].values()) == count
    assert outcome["rows"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("role", [faults.write, faults.bring_in, faults.clean])
def test_a_crash_at_each_step_leaves_a_sound_workspace(tmp_path, monkeypatch, role):
    """The folder is copied before every step, which is what a kill there would leave."""
    (journals := tmp_path / "journals").mkdir()
    ws = ek.open(tmp_path / "evals")
    always = type("Dice", (), {"random": lambda self: 0.0, "randrange": lambda self, n: 0})()
    for index in range(15):  # One short of a merge.
        faults.write(ws, f"before-{index}", lambda line: None, always)
    (journals / "old").write_text("".join(f"stored before-{i} 1\n" for i in range(15)))
    crashes = []

    def copy_first(original):
        def step(*args, **kwargs):
            if original.__name__ != "remove" or len(crashes) % 8:
                crashes.append(shutil.copytree(ws.path, tmp_path / f"crash-{len(crashes)}"))
            return original(*args, **kwargs)

        return step

    with monkeypatch.context() as patch:
        for owner, name in faults.STEPS:
            if name not in ("merge_into", "write_query"):
                patch.setattr(owner, name, copy_first(getattr(owner, name)))
        role(ws, "new", lambda line: None, always)
    assert len(crashes) >= 8
    for crash in crashes:
        ws = ek.open(crash)
        assert faults.verify(ws, journals) >= 15
        ws.check()
