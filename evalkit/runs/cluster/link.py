"""Calling the methods of an object in another process, in order, from any thread."""

import itertools
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import ray
from ray import cloudpickle

from evalkit.core.errors import ClusterError, describe
from evalkit.runs.cluster.mailbox import Letter

DRIVER = "driver"


class Dispatcher:
    """One process's end of the mailbox.

    Args:
        mailbox: The actor.
        name: Whose letters to fetch.
        on_failure: Told if the mailbox is gone, or a letter cannot be dealt with.
    """

    def __init__(self, mailbox: Any, name: str, on_failure: Callable[[Exception], None]) -> None:
        self._mailbox = mailbox
        self._name = name
        self._on_failure = on_failure
        self._outbox: SimpleQueue[Letter | None] = SimpleQueue()
        self._links: dict[str, Channel] = {}

    def link(self, peer: str) -> "Channel":
        """A link to another process."""
        self._links[peer] = Channel(lambda content: self._outbox.put((peer, content)))
        return self._links[peer]

    def open(self) -> None:
        """Start sending and delivering."""
        for work in (self._send, self._deliver):
            threading.Thread(target=self._guarded, args=(work,), daemon=True).start()

    def close(self) -> None:
        """Send no more. Delivering ends with the mailbox."""
        self._outbox.put(None)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._on_failure(error)

    def _send(self) -> None:
        # One call at a time keeps the order, and gathers all that is written meanwhile.
        while True:
            letters = [self._outbox.get()]
            letters += [self._outbox.get() for _ in range(self._outbox.qsize())]
            if None in letters:
                return
            ray.get(self._mailbox.put.remote(self._name, letters))

    def _deliver(self) -> None:
        while True:
            for sender, content in ray.get(self._mailbox.take.remote(self._name)):
                self._links[sender].receive(content)


class Channel:
    """One end of a conversation between two processes.

    Attributes:
        handler: The object whose methods the other end calls. One that must wait returns a Future.
        closed: Why no more answers will come, once that is so.
        lock: Held while the handler is called.
    """

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self.handler: Any = None
        self.closed: BaseException | None = None
        self._send = send
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[Any]] = {}
        self.lock = threading.RLock()

    def tell(self, method: str, *args: Any) -> None:
        """Call a method at the other end, and wait for nothing."""
        self._write(None, method, args)

    def ask(self, method: str, *args: Any) -> Future[Any]:
        """Call a method at the other end, for what it returns or raises."""
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # A waiter that gives up must not cancel it.
        number = next(self._numbers)
        self._unanswered[number] = answer
        self._write(number, method, args)
        if self.closed:
            self.close(self.closed)
        return answer

    def close(self, reason: BaseException) -> None:
        """Fail the questions that are open, and from now on take none, nor any answer."""
        with self.lock:
            self.closed = self.closed or reason
            while self._unanswered:
                self._unanswered.popitem()[1].set_exception(self.closed)

    def receive(self, content: bytes) -> None:
        """Deal with a message from the other end."""
        number, method, args = pickle.loads(content)
        with self.lock:
            if number is None:
                getattr(self.handler, method)(*args)
            elif self.closed:
                return
            elif method is None:
                _complete(self._unanswered.pop(number), *args)
            else:
                self._answer(number, getattr(self.handler, method), args)

    def _answer(self, number: int, method: Callable[..., Any], args: tuple[Any, ...]) -> None:
        def reply(value: Any, error: BaseException | None) -> None:
            try:
                self._write(number, None, (value, error))
            except Exception as unsendable:  # The other end must not wait for ever.
                self._write(number, None, (None, ClusterError(describe(error or unsendable))))

        def reply_when(done: Future[Any]) -> None:
            if not done.cancelled():
                reply(None if done.exception() else done.result(), done.exception())

        try:
            value = method(*args)
        except Exception as error:
            reply(None, error)
        else:
            if isinstance(value, Future):
                value.add_done_callback(reply_when)
            else:
                reply(value, None)

    def _write(self, number: int | None, method: str | None, args: tuple[Any, ...]) -> None:
        self._send(cloudpickle.dumps((number, method, args)))


def _complete(answer: Future[Any], value: Any, error: BaseException | None) -> None:
    if error is None:
        answer.set_result(value)
    else:
        answer.set_exception(error)
