"""Kill or interrupt a workspace's users, and check that no row is lost or doubled.

Run from the repository's root: python -m benchmarks.faults kills|interrupts [--s3] [--count 1000]
With --s3, SeaweedFS's `weed` must be on the PATH.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.support import faults
from tests.support.s3 import S3Server

# Readers check every row at every read, so a fresh workspace now and then keeps them quick.
FAULTS_PER_WORKSPACE = 250


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=["kills", "interrupts"])
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started, totals, server = time.monotonic(), Counter[str](), None
    with ExitStack() as stack:
        if options.s3:
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
            server = S3Server(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            server.start()
            stack.callback(server.stop)
        for done in range(0, options.count, FAULTS_PER_WORKSPACE):
            count, seed = min(FAULTS_PER_WORKSPACE, options.count - done), f"{options.seed}/{done}"
            with tempfile.TemporaryDirectory() as root:
                outcome = faults.run(Path(root), options.fault, count, seed, server)
            found = outcome.pop("faults")
            totals.update({f"{options.fault} {when}": n for when, n in found.items()} | outcome)
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()))
    print(f"Nothing lost, doubled or seen with wrong metrics ({time.monotonic() - started:.0f} s).")


if __name__ == "__main__":
    main()
