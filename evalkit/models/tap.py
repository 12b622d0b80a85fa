"""A copy of a streamed response, taken as the application reads it."""

import gc
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from evalkit.core.errors import describe
from evalkit.models.streams import has_token

CLOSED_EARLY = "The application closed the stream before the reply was complete."
_collector = threading.local()


def _note_collection(phase: str, _: object) -> None:
    _collector.running = phase == "start"


gc.callbacks.append(_note_collection)


class Tap:
    """Listens to a response without holding a byte back, and calls `on_end` once.

    The end is when the body runs out or breaks, or the response is closed or dropped.

    Attributes:
        exhausted: Whether the body was read to its end.
        interruption: Why it was not, in words.
    """

    def __init__(
        self, response: Any, clock_ms: Callable[[], float], on_end: Callable[["Tap"], None]
    ) -> None:
        self.first_token_ms: float | None = None
        self.last_byte_ms = clock_ms()
        self.exhausted = False
        self.interruption: str | None = CLOSED_EARLY
        self._clock_ms = clock_ms
        self._on_end = on_end
        self._content = bytearray()
        self._searched = 0
        self._pulling = False
        self.end = weakref.finalize(response, self._report)
        self._listen(response)

    def text(self) -> str:
        """The body so far."""
        return self._content.decode(errors="replace")

    def _listen(self, response: Any) -> None:
        read, close = response.iter_bytes, response.close
        async_read, async_close = response.aiter_bytes, response.aclose

        def iter_bytes(chunk_size: int | None = None) -> Iterator[bytes]:
            chunks = read(chunk_size)
            while True:
                with self:
                    chunk = next(chunks, None)
                self._take(chunk)
                if chunk is None:
                    return
                yield chunk

        async def aiter_bytes(chunk_size: int | None = None) -> AsyncIterator[bytes]:
            chunks = async_read(chunk_size)
            try:
                while True:
                    with self:
                        chunk = await anext(chunks, None)
                    self._take(chunk)
                    if chunk is None:
                        return
                    yield chunk
            finally:
                await chunks.aclose()

        def closing() -> None:
            self._closed()
            close()

        async def async_closing() -> None:
            self._closed()
            await async_close()

        response.iter_bytes, response.close = iter_bytes, closing
        response.aiter_bytes, response.aclose = aiter_bytes, async_closing

    def __enter__(self) -> None:
        self._pulling = True

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._pulling = False
        if isinstance(error, Exception):
            self.interruption = f"The stream broke off: {describe(error)}"
        if error is not None:
            self.end()

    def _take(self, chunk: bytes | None) -> None:
        if chunk is None:
            self.exhausted, self.interruption = True, None
            self.end()
            return
        self.last_byte_ms = self._clock_ms()
        self._content += chunk
        if self.first_token_ms is None:
            lines_end = self._content.rfind(b"\n") + 1
            if has_token(self._content[self._searched : lines_end].decode(errors="replace")):
                self.first_token_ms = self.last_byte_ms
            self._searched = lines_end

    def _closed(self) -> None:
        # A response closes itself on reading its last bytes, before it hands them over.
        if not self._pulling:
            self.end()

    def _report(self) -> None:
        if getattr(_collector, "running", False):
            # The collector may have stopped this thread anywhere, even in the middle of a write.
            threading.Thread(target=self._on_end, args=(self,)).start()
        else:
            self._on_end(self)
