"""What an evaluator is. Built-ins and users' functions both go through this interface."""

import functools
import importlib
import inspect
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, overload

from evalkit.core.errors import InputError
from evalkit.core.metric import Kind
from evalkit.models.model import Model

REQUIRED = inspect.Parameter.empty


@dataclass(kw_only=True, eq=False)
class Evaluator:
    """Turns a row into metrics. A subclass keeps its settings as fields and defines `__call__`.

    `__call__` may be sync or async. It asks for what it needs by parameter name: any column,
    any key of `metadata`, and `judge`. It returns a bool, a number, a label, a `Metric`, None
    where it does not apply, or several of them as a dict or as a list of named metrics.

    Attributes:
        name: The metric's name; by default the class name in snake case.
        scale: The lowest and highest possible value. One outside it is an error.
        threshold: The worst value that still passes.
        higher_is_better: Whether high values, or True, are the good ones.
    """

    name: str = ""
    scale: tuple[float, float] | None = None
    threshold: float | None = None
    higher_is_better: bool = True

    # Raised when a built-in comes to mean something else, so that its old scores are set apart.
    version: ClassVar[int | None] = None
    # Whether it is a built-in that can take long, and so must not run on the event loop.
    blocks: ClassVar[bool] = False
    # The summary's own metric, for an evaluator that stores nothing per row.
    reports: ClassVar[str | None] = None
    # The reason that goes with a bare False.
    fault: ClassVar[str | None] = None
    # Whether it gives a label beside its score, so that `threshold` is for the score alone.
    adds_label: ClassVar[bool] = False
    # Whether it is a built-in whose values follow `scale`, as those of most do not.
    takes_scale: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError(f"An evaluator's name must be text, not {self.name!r}.")
        self.name = self.name or snake_case(type(self).__name__)
        if self.scale is not None:
            self.scale = checked_scale(self.scale)
        if is_built_in(self) and not self.takes_scale and self.scale != type(self).scale:
            raise InputError(
                f"{type(self).__name__} has a scale of its own, so leave out scale=. To choose "
                "one, use ek.Rubric(criteria, scale=...) or a function."
            )
        if self.threshold is not None:
            low, high = self.scale or (-math.inf, math.inf)
            if not (is_number(self.threshold) and low <= self.threshold <= high):
                within = f" from {low:g} to {high:g}" if self.scale else ""
                raise InputError(
                    f"The threshold of {self.name!r} must be a number{within}, "
                    f"not {self.threshold!r}."
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    @property
    def function(self) -> Callable[..., Any]:
        """What is called for each row."""
        return self.__call__

    def inputs(self) -> dict[str, Any]:
        """The names that it asks for, each with its default or `REQUIRED`. `**` means all."""
        found: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(
                    f"{self.name!r} gets {name!r} by name, so it cannot be positional-only. "
                    "Remove the `/`, or wrap it: lambda output: ..."
                )
            if parameter.kind is parameter.VAR_KEYWORD:
                found["**"] = None
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                found[name] = parameter.default
        return found

    def needs(self) -> list[tuple[str, ...]]:
        """What a row must have to get a value: one input of each group.

        The output is not among them, since a result without one has an empty answer.
        """
        required = (name for name, default in self.inputs().items() if default is REQUIRED)
        return [(name,) for name in required if name not in ("output", "judge")]

    def own_model(self) -> Model | str | None:
        """The model behind its `judge` parameter, if not the judge of the whole evaluation."""
        return None

    def metric_names(self) -> list[str] | None:
        """The names of its metrics, or None if only its results can tell."""
        return [self.name] if self._returns() <= {"bool", "int", "float", "str"} else None

    def kind(self) -> Kind | None:
        """The kind of its metrics, where the options or the return annotation declare it."""
        if self.scale is not None:
            return "bounded"
        returns = self._returns()
        if returns & {"int", "float"}:
            return "unbounded"
        if returns == {"bool"}:
            return "pass_fail"
        return "label" if returns == {"str"} else None

    def _returns(self) -> set[str]:
        """The types in a return annotation such as `bool | None`, which may be a string."""
        annotation = inspect.signature(self.function).return_annotation
        text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
        if re.search(r"(?<!Optional)(?<!Union)\[", text):
            return {text}
        return set(re.findall(r"\w+", text)) - {"None", "Optional", "Union"} or {"None"}


class Check(Evaluator):
    """An evaluator with one metric, which passes or fails."""

    def metric_names(self) -> list[str]:
        return [self.name]

    def kind(self) -> Kind:
        return "pass_fail"


@dataclass(kw_only=True, eq=False)
class Score(Evaluator):
    """An evaluator with one metric, from 0 to 1."""

    scale: tuple[float, float] | None = (0, 1)

    def metric_names(self) -> list[str]:
        return [self.name]


class FunctionEvaluator(Evaluator):
    """A plain function as an evaluator. It can still be called as it was."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        named = function.func if isinstance(function, functools.partial) else function
        own_name = getattr(named, "__name__", snake_case(type(named).__name__))
        if own_name == "<lambda>" and not options.get("name"):
            raise InputError('A lambda has no name. Write ek.evaluator(lambda ..., name="brief").')
        self._function = function
        self.__doc__ = named.__doc__
        options["name"] = options.get("name") or own_name
        super().__init__(**options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<evaluator {self.name}({', '.join(self.inputs())})>"

    @property
    def function(self) -> Callable[..., Any]:
        return self._function

    def needs(self) -> list[tuple[str, ...]]:
        return []  # A function gets None for what is missing, and decides for itself.


@overload
def evaluator(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    scale: tuple[float, float] | None = None,
    threshold: float | None = None,
    higher_is_better: bool | None = None,
) -> Evaluator: ...
@overload
def evaluator(
    *,
    name: str | None = None,
    scale: tuple[float, float] | None = None,
    threshold: float | None = None,
    higher_is_better: bool | None = None,
) -> Callable[[Callable[..., Any]], Evaluator]: ...
def evaluator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    scale: tuple[float, float] | None = None,
    threshold: float | None = None,
    higher_is_better: bool | None = None,
) -> Any:
    """Make an evaluator of a function: `@evaluator`, `@evaluator(...)` or `evaluator(fn, ...)`.

    >>> @ek.evaluator(threshold=20, higher_is_better=False)
    ... def words(output):
    ...     return len(output.split())

    Args:
        function: Sync or async. It asks for columns, case fields and `judge` by parameter name.
        name: Its metric's name; by default the function's.
        scale: The lowest and highest value.
        threshold: The value from which, or up to which, it passes.
        higher_is_better: True unless you say.
    """
    known = {
        "name": name,
        "scale": scale,
        "threshold": threshold,
        "higher_is_better": higher_is_better,
    }
    options: dict[str, Any] = {
        option: given for option, given in known.items() if given is not None
    }
    if function is None:
        return functools.partial(evaluator, **options)
    if isinstance(function, FunctionEvaluator):
        options = {option: getattr(function, option) for option in known} | options
        function = function.function
    elif isinstance(function, Evaluator):
        raise InputError(f"Give the options to {type(function).__name__}(...) itself.")
    if not callable(function):
        raise InputError(f"An evaluator is a function or an ek.Evaluator, not {function!r}.")
    return FunctionEvaluator(function, **options)


def as_evaluator(given: Any) -> Evaluator:
    """The evaluator that a user means by an item of their list."""
    if isinstance(given, type):
        raise InputError(f"{given.__name__} is a class. Write {given.__name__}().")
    if not isinstance(given, Evaluator):
        return evaluator(given)
    if not given.name:  # A subclass with an __init__ of its own.
        Evaluator.__post_init__(given)
    return given


def is_built_in(evaluator: Evaluator) -> bool:
    """Whether the evaluator's code is ours."""
    ours = type(evaluator).__module__.startswith("evalkit.")
    return ours and not isinstance(evaluator, FunctionEvaluator)


def extends_built_in(evaluator: Evaluator) -> bool:
    """Whether the evaluator is a built-in, or of a user's subclass of one."""
    bases = set(type(evaluator).__mro__) - {Evaluator, FunctionEvaluator}
    return any(base.__module__.startswith("evalkit.") for base in bases)


def checked_scale(scale: Any) -> tuple[float, float]:
    """A scale as a pair of finite numbers in rising order."""
    match scale:
        case [low, high] if is_number(low) and is_number(high) and low < high:
            return float(low), float(high)
    raise InputError(f"A scale is (lowest, highest), such as (1, 5), not {scale!r}.")


def is_number(value: Any) -> bool:
    """Whether a value is a finite number, and not a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    """Refuse a setting that is not one of its choices."""
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def preload(*modules: str) -> None:
    """Import what scoring will need. In a run, a slow import would add to calls' durations."""
    for module in modules:
        importlib.import_module(module)


def snake_case(name: str) -> str:
    """`ExactMatch` as `exact_match`, and `MRR` as `mrr`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
