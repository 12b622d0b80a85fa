"""What is kept about a run besides its results: its state, its prompts and the git commit."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.core.stamps import now
from evalkit.runs.variants import Variant
from evalkit.store.store import Store

PROMPT_VERSIONS = "prompt_versions"


class RunRecord:
    """The rows of `runs` for one run, one for each variant.

    Args:
        store: The workspace.
        variants: In the user's order. The first is the baseline of later comparisons.
        **columns: The values that all of the rows share.
    """

    def __init__(self, store: Store, variants: Sequence[Variant], **columns: Any) -> None:
        self._store = store
        self._variants = variants
        self._columns = {**columns, "git_commit": git_commit(), "started_at": now()}
        for prompt in {variant.prompt for variant in variants if variant.prompt}:
            store.documents.put(PROMPT_VERSIONS, prompt.version, prompt.to_dict(), overwrite=False)

    def write(self, finished: bool, details: Mapping[str, Any]) -> None:
        """Store the run's state as it is now."""
        self._store.append(
            runs=[
                {
                    **self._columns,
                    **variant.key,
                    "finished": finished,
                    "details": {**details, "position": position},
                }
                for position, variant in enumerate(self._variants)
            ]
        )


def git_commit() -> str | None:
    """The commit of the current folder's repository, with `-dirty` if tracked files are edited."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
