"""Making Ctrl-C reach the user as KeyboardInterrupt, with no lock left held.

DuckDB reports an interrupt as a RuntimeError, or as one of its own errors if it came while DuckDB
was calling Python. Python drops one that comes during `__del__`, and skips a `with` block's
clean-up if one comes just as the block starts or ends. No error's type or text tells these cases
from real failures, so during a public call we listen to the signal itself.
"""

import functools
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from types import FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_SPECIAL_METHODS = ("__len__", "__iter__", "__getitem__", "__delitem__", "__repr__", "_repr_html_")
_WEAK_REFERENCES = ("weakref", "_weakrefset")
_END = object()
_thread = threading.local()  # Only the main thread gets signals, so only it has a `call`.


def interruptible(target: F) -> F:
    """Decorate a function or a class, so that an interrupt of a public call is raised as it is."""
    if isinstance(target, type):
        _decorate_methods(target)
        return target

    @functools.wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if threading.current_thread() is not threading.main_thread():
            return target(*args, **kwargs)
        with _Call():
            return target(*args, **kwargs)

    @functools.wraps(target)
    def generate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        # Step by step, since the user's own code runs in between.
        with closing(target(*args, **kwargs)) as items:
            while (item := _next(items)) is not _END:
                yield item

    return cast(F, generate if inspect.isgeneratorfunction(target) else call)


def raise_if_interrupted() -> None:
    """For code that is about to recover from an error, which may be an interrupt in disguise."""
    if (call := getattr(_thread, "call", None)) and call.interrupt:
        raise call.interrupt from None


@interruptible
def _next(items: Iterator[Any]) -> Any:
    return next(items, _END)


def _decorate_methods(cls: type) -> None:
    for name in dir(cls):
        if not name.startswith("_") or name in _SPECIAL_METHODS:
            member = inspect.getattr_static(cls, name)
            if isinstance(member, property) and member.fget:
                setattr(cls, name, member.getter(interruptible(member.fget)))
            elif inspect.isfunction(member):
                setattr(cls, name, interruptible(member))


class _Call:
    """One public call on the main thread. The outermost handles the signal for all.

    Attributes:
        interrupt: What the program's own handler has raised during this call.
    """

    def __init__(self) -> None:
        self.interrupt: BaseException | None = None
        self._outer: _Call | None = getattr(_thread, "call", None)
        self._programs_handler: Any = None if self._outer else signal.getsignal(signal.SIGINT)

    def __enter__(self) -> None:
        if callable(self._programs_handler):
            signal.signal(signal.SIGINT, self._handle)
        _thread.call = self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _thread.call = self._outer
        if callable(self._programs_handler):
            current = signal.signal(signal.SIGINT, self._programs_handler)
            if current != self._handle:  # The user's function has set another meanwhile.
                signal.signal(signal.SIGINT, current)
        if self.interrupt:
            _stop_waiting()
            if not isinstance(error, type(self.interrupt)):
                raise self.interrupt from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._programs_handler(number, frame)
        except BaseException as interrupt:
            is_first, self.interrupt = self.interrupt is None, interrupt
            call = getattr(_thread, "call", None)
            while call:
                call.interrupt, call = interrupt, call._outer
            if not (is_first and _must_finish(frame)):
                _stop_waiting()
                raise
            # Python calls a profiler at every call and return, and lets its errors through.
            sys.setprofile(_raise_when_safe)


def _raise_when_safe(frame: FrameType, event: str, _: object) -> None:
    if event in ("call", "c_return") and not _must_finish(frame):
        raise_if_interrupted()


def _stop_waiting() -> None:
    if sys.getprofile() is _raise_when_safe:
        sys.setprofile(None)


def _must_finish(frame: FrameType | None) -> bool:
    """Whether an exception here would be dropped, or cut short the clean-up of a `with` block."""
    if frame and frame.f_code.co_name in ("__enter__", "__exit__"):
        return True
    # Deeper down, `__enter__` may be waiting for a lock, and a user's `__exit__` for anything.
    while frame and frame.f_back:
        name, caller = frame.f_code.co_name, frame.f_back.f_globals.get("__name__", "")
        is_cleaning_up = name == "__exit__" and caller.startswith(("evalkit.", "filelock."))
        is_finalizer = name == "__del__" or frame.f_globals.get("__name__") in _WEAK_REFERENCES
        if is_cleaning_up or is_finalizer or frame.f_code in _OWN_CODE:
            return True
        frame = frame.f_back
    return False


_OWN_CODE = (_Call.__enter__.__code__, _Call._handle.__code__)
