"""How soon drift catches a real fall in accuracy, and how often it alarms without one.

    python benchmarks/drift.py DATA [--streams 400]

DATA holds llmdrift/prime.csv (Chen, Zaharia and Zou 2023, Apache-2.0): GPT-4 of March 2023, right
on 84%, and of June, on 50%. Streams are drawn from its rows with replacement. An alarm at any row
counts, as if drift were run after each. Most streams go straight to the detector, and one of each
kind also goes through a workspace, which must agree.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import verdict

import evalkit as ek
from evalkit.stats.drift import Shift, shifts
from evalkit.stats.estimate import PASS_FAIL, Scale

ROWS, BEFORE, AFTER = 10_000, 2000, 1000
# The rows of a session, and the chance that each is the session's first question asked again.
SESSIONS = {
    "no sessions": (1, 0.0),
    "sessions of 4, unrelated questions": (4, 0.0),
    "sessions of 4, half of them one question": (4, 0.5),
    "sessions of 4, all one question": (4, 1.0),
    "sessions of 10, half of them one question": (10, 0.5),
}


def sessions(draw: np.random.Generator, values: np.ndarray, rows: int, kind: str) -> np.ndarray:
    """A row of values for each session."""
    size, again = SESSIONS[kind]
    drawn = draw.choice(values, (rows // size, size))
    return np.where(draw.random(drawn.shape) < again, drawn[:, :1], drawn)


def changes(stream: np.ndarray, scale: Scale = PASS_FAIL) -> list[Shift]:
    return shifts(stream.mean(axis=1), np.full(len(stream), float(stream.shape[1])), scale)


def detected_in_workspace(stream: np.ndarray) -> int:
    """The session at which `dataset.drift` raises its first alarm."""
    rows, size = np.arange(stream.size), stream.shape[1]
    times = pd.Timestamp("2023-03-01", tz="UTC") + pd.to_timedelta(rows, "min")
    frame = pd.DataFrame(
        {"input": "Is it prime?", "created_at": times, "right": stream.ravel() > 0}
    )
    if size > 1:
        frame["session_id"] = [f"session-{row // size}" for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        ws = ek.open(folder)
        ws.import_logs(frame, metrics=["right"])
        return int(times.get_loc(ws.logs.drift("right").df()["detected_at"][0])) // size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--streams", type=int, default=400)
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.data / "llmdrift" / "prime.csv")
    march, june = (table[table["model"].str.endswith(f"gpt-4-{day}")] for day in ("0314", "0613"))
    good, bad = (rows["right"].to_numpy(float) for rows in (march, june))
    draw, streams = np.random.default_rng(0), range(arguments.streams)
    print(f"From {good.mean():.1%} to {bad.mean():.1%} after {BEFORE:,} rows")
    for kind, (size, _) in SESSIONS.items():
        alarms = np.mean([bool(changes(sessions(draw, good, ROWS, kind))) for _ in streams])
        delays = []
        for number in streams:
            stream = np.vstack(
                [sessions(draw, good, BEFORE, kind), sessions(draw, bad, AFTER, kind)]
            )
            found = changes(stream)
            assert number or found[0].detected == detected_in_workspace(stream)
            later = ((shift.detected + 1) * size - BEFORE for shift in found)
            delays.append(next((delay for delay in later if delay > 0), np.inf))
        delay = float(np.median(delays))
        print(
            f"{kind}: caught after a median of {delay:.0f} rows ({verdict(delay, 100)}); "
            f"{alarms:.1%} of unchanged streams alarm ({verdict(alarms, 0.05)})"
        )
    for column in ("latency", "cost"):
        values, scale = march[column].to_numpy(), Scale("unbounded")
        unchanged = (sessions(draw, values, ROWS, "no sessions") for _ in streams)
        print(f"{column}: {np.mean([bool(changes(s, scale)) for s in unchanged]):.1%} alarm")


if __name__ == "__main__":
    main()
