"""The actor through which the driver and its workers write to each other.

Ray lets nobody call a driver, or a worker whose main thread is busy. This module imports nothing
heavy, so that the actor is up before the workers are.
"""

import asyncio
from collections import defaultdict

Letter = tuple[str, bytes]  # The other party's name, and a pickled message.


class Mailbox:
    """Keeps letters, in order, until they are fetched."""

    def __init__(self) -> None:
        self._boxes: dict[str, asyncio.Queue[Letter]] = defaultdict(asyncio.Queue)

    async def put(self, sender: str, letters: list[Letter]) -> None:
        """Leave letters for their recipients."""
        for recipient, content in letters:
            self._boxes[recipient].put_nowait((sender, content))

    async def take(self, recipient: str) -> list[Letter]:
        """Wait for letters, and return all that there are."""
        box = self._boxes[recipient]
        first = await box.get()
        return [first, *(box.get_nowait() for _ in range(box.qsize()))]
