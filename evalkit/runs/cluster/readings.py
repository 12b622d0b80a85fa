"""Evaluators' return values on their way from a worker to the driver's recorders.

A metric's name and kind can depend on all the values so far, so workers grade nothing. In place
of each evaluator's records they make one, a reading, which carries what it returned.
"""

import functools
import pickle
from collections.abc import Iterator
from typing import Any

from ray import cloudpickle

from evalkit.core.values import clean_text
from evalkit.runs.scoring.records import Record, error_text
from evalkit.runs.scoring.scorer import Scorer

# The columns of the metrics table that a reading uses, in the order in which `record` takes them.
COLUMNS = ["row_id", "metric", "label", "error", "reason"]


class Reader:
    """A worker's stand-in for the `Recorder` of one evaluator."""

    def __init__(self, name: str) -> None:
        self._blank = Record(name, "", True)

    def returned(self, row_id: str, value: Any) -> list[Record]:
        try:
            pickled = cloudpickle.dumps(list(value) if isinstance(value, Iterator) else value)
        except Exception as error:  # A generator runs only now.
            return self.failed(row_id, error_text(error))
        return [self._blank._replace(label=pickled.hex())]

    def failed(self, row_id: str, error: str) -> list[Record]:
        return [self._blank._replace(error=clean_text(error))]

    def skipped(self, reason: str) -> list[Record]:
        return [self._blank._replace(reason=reason)]


class Recorders:
    """The driver's recorders, as takers of readings."""

    def __init__(self, scorer: Scorer) -> None:
        self._by_name = {step.evaluator.name: step.recorder for step in scorer.steps}
        self._unpickle = functools.lru_cache(256)(lambda text: pickle.loads(bytes.fromhex(text)))

    def record(
        self, row_id: str, name: str, pickled: str | None, error: str | None, reason: str | None
    ) -> list[Record]:
        """The records that the local engine would have made."""
        recorder = self._by_name[name]
        if error is not None:
            return recorder.failed(row_id, error)
        if reason is not None:
            return recorder.skipped(reason)
        return recorder.returned(row_id, self._unpickle(pickled))
