"""What is being tested: the grid of a target, models and prompts, checked before any call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from evalkit.core.case import Case
from evalkit.core.errors import InputError
from evalkit.core.message import ChatMessage, as_chat, read_input
from evalkit.core.values import several, to_text
from evalkit.models.model import Model, as_model
from evalkit.models.prices import Price
from evalkit.models.prompt import Prompt
from evalkit.runs.targets import Target

Item = TypeVar("Item")
Models = Iterable[Model | str] | Model | str | None
Prompts = Iterable[Prompt] | Prompt | None


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to answer a case.

    Attributes:
        target: The user's function. Without one, evalkit calls the model itself.
        label: What the `target` column holds.
        model: A Model or a name, as it was given.
        by_hand: Whether the user's own code answers, in a scenario.
    """

    target: Target | None = None
    label: str | None = None
    model: Model | str | None = None
    prompt: Prompt | None = None
    by_hand: bool = False

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        """The columns of a result that describe the variant."""
        columns: dict[str, Any] = {"target": self.label, "model": None, "prompt": None}
        if self.model is not None:
            model = as_model(self.model)
            columns |= {"model": model.label, "params": model.params or None}
            # The user's own code may send a bare name to any provider.
            if model.has_own_provider or not (self.target or self.by_hand):
                columns["provider"] = model.provider
        if self.prompt is not None:
            columns |= {"prompt": self.prompt.name, "prompt_version": self.prompt.version}
        return columns

    @property
    def key(self) -> dict[str, str | None]:
        """The columns that tell this variant from the others of its execution."""
        return {name: self.columns[name] for name in ("target", "model", "prompt")}

    @property
    def name(self) -> str:
        """The variant in words, such as `gpt-5-mini / terse`."""
        return " / ".join(filter(None, self.key.values()))

    @property
    def params(self) -> dict[str, Any]:
        """What the prompt adds to a request, besides the messages."""
        return self.prompt.params if self.prompt else {}

    @property
    def prices(self) -> dict[str, Price]:
        """Its model's own price, which holds for a target's calls to that model too."""
        model = self.model
        return {model.name: model.price} if isinstance(model, Model) and model.price else {}

    def messages(self, case: Case, input: Any) -> list[ChatMessage]:
        """The messages that put an input, or a conversation, to the model."""
        return self.prompt.messages(case, input=input) if self.prompt else as_chat(input)


def variants(
    cases: Sequence[Case],
    models: Models = None,
    prompts: Prompts = None,
    target: Callable[..., Any] | None = None,
    label: str | None = None,
    simulated: bool = False,
) -> list[Variant]:
    """Every model with every prompt, through the target if there is one.

    Args:
        cases: The cases, each of which must be able to fill in the prompts.
        models: Models or their names.
        prompts: Prompts.
        target: The user's function.
        label: The target's name in results; by default the function's own.
        simulated: Whether a simulated user supplies the input.

    Raises:
        InputError: If the grid is empty or ambiguous, or needs something that the cases lack.
    """
    models = _distinct(_listed(models, "models"), "Model", "label", _model_label)
    prompts = _distinct(_listed(prompts, "prompts"), "Prompt", "name", _prompt_name)
    if label is not None and not (isinstance(label, str) and label.strip()):
        raise InputError(f"label= takes some text, not {label!r}.")
    if target is None and not models:
        raise InputError(
            "There is nothing to run. Pass models=['gpt-5-mini'], or target= your own function."
        )
    for prompt in prompts:
        prompt.check((replace(case, input="") for case in cases) if simulated else cases)
        if target is None and not prompt.variables and _inputs_differ(cases):
            raise InputError(
                f"Prompt {prompt.name!r} would send the same messages for every case. Put "
                "{input} in its user=, where the case's input belongs."
            )
    function = None if target is None else Target(target)
    if function is not None:
        _check_target(function, cases, models, prompts)
        label = label or function.name
    if not (prompts or simulated) and (function is None or function.needs("messages")):
        _require_input(cases)
    elif function is not None and function.needs("input") and not simulated:
        _require_input(cases, in_all=False)
    if function is None or function.needs("messages"):
        for case in cases:  # Refuses now what could not be sent, such as a file that is gone.
            read_input(None if isinstance(case.input, str) else case.input)
    return [
        Variant(function, label, model, prompt)
        for model in models or [None]
        for prompt in prompts or [None]
    ]


def _listed(given: Any, name: str) -> list[Any]:
    items = list(given if isinstance(given, dict) else several(given))
    if given is not None and not items:
        raise InputError(f"{name}= is empty. Give at least one, or leave it out.")
    return items


def _model_label(model: Model | str) -> tuple[str, object]:
    model = as_model(model)
    return model.label, (model.identity, model.key_digest)


def _prompt_name(prompt: object) -> tuple[str, object]:
    if not isinstance(prompt, Prompt):
        raise InputError(
            f"prompts= takes ek.Prompt('name', system=..., user=...), not {prompt!r:.80}."
        )
    return prompt.name, prompt.version


def _distinct(
    items: list[Item], kind: str, option: str, identify: Callable[[Item], tuple[str, object]]
) -> list[Item]:
    """The items less exact repeats. Two that differ under one name would pool their results."""
    seen: dict[str, tuple[object, Item]] = {}
    for item in items:
        name, content = identify(item)
        if seen.setdefault(name, (content, item))[0] != content:
            raise InputError(
                f"Two different {kind}s have the {option} {name!r}, so their results could not be "
                f"told apart. Give each its own, as in ek.{kind}(..., {option}='{name}-2')."
            )
    return [item for _, item in seen.values()]


def _check_target(
    target: Target, cases: Sequence[Case], models: Sequence[object], prompts: Sequence[Prompt]
) -> None:
    offered = ["messages", "iteration", "client"]
    offered += ["model"] * bool(models) + ["prompt"] * bool(prompts)
    target.check(cases, offered)
    # Such variants would all be the same function under different names.
    if len(models) > 1 and not target.asks_for("model"):
        raise InputError(
            f"The run has {len(models)} models, but the target {target.name} would not know which "
            "to use. Give it a parameter named `model`."
        )
    if len(prompts) > 1 and not (target.asks_for("prompt") or target.asks_for("messages")):
        raise InputError(
            f"The run has {len(prompts)} prompts, but the target {target.name} would not know "
            "which to use. Give it a parameter named `prompt` or `messages`."
        )


def _inputs_differ(cases: Sequence[Case]) -> bool:
    return len({to_text(case.input) for case in cases}) > 1


def _require_input(cases: Sequence[Case], in_all: bool = True) -> None:
    lacking = [case for case in cases if case.input is None]
    if lacking and (in_all or len(lacking) == len(cases)):
        case = lacking[0]
        has = f" Its other fields are {', '.join(case.metadata)}." if case.metadata else ""
        hint = ", or pass user=ek.SimulatedUser() to play its goal" if case.goal else ""
        raise InputError(
            f"The case {case.scenario!r} has no `input`.{has} Give every case one{hint}."
        )
