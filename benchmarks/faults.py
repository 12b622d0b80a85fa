"""Kill writers, scorers, importers, mergers and cleaners, and check that no row is lost or doubled.

Run from the repository's root: python -m benchmarks.faults [--kills 1000] [--seed 0]
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import faults

# Readers check every row at every read, so a fresh workspace now and then keeps them quick.
KILLS_PER_WORKSPACE = 250


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started, totals = time.monotonic(), Counter[str]()
    for done in range(0, options.kills, KILLS_PER_WORKSPACE):
        with tempfile.TemporaryDirectory() as root:
            kills = min(KILLS_PER_WORKSPACE, options.kills - done)
            outcome = faults.run(Path(root), kills, seed=f"{options.seed}/{done}")
        totals.update({f"kills {when}": count for when, count in outcome.pop("kills").items()})
        totals.update(outcome)
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()))
    print(f"Nothing lost, doubled or seen with wrong metrics ({time.monotonic() - started:.0f} s).")


if __name__ == "__main__":
    main()
