"""The prompts that a workspace keeps by name, each with all its versions."""

from typing import Any

import pandas as pd

from evalkit.api.named import Named
from evalkit.core.errors import InputError, NotFoundError
from evalkit.core.interrupts import interruptible
from evalkit.core.stamps import now
from evalkit.models.prompt import Prompt

_ABOUT = ("optimization", "verdict", "model")


@interruptible
class Prompts(Named[Prompt]):
    """`ws.prompts[name]` is the newest version of a prompt."""

    _kind = "prompts"
    _noun = "prompt"
    _columns = ("prompt_version", "system", "user")
    _how_to_add = "Add one with ws.prompts.save(prompt), or promote() an optimization's winner."

    def save(
        self,
        prompt: Prompt,
        *,
        optimization: str | None = None,
        verdict: str | None = None,
        model: str | None = None,
    ) -> Prompt:
        """Make a prompt the newest version of its name, unless it already is.

        Args:
            prompt: The prompt. Saving an older version again rolls back to it.
            optimization: The optimization that it came from.
            verdict: What that optimization's test said of it.
            model: The model that it is meant for.
        """
        if not isinstance(prompt, Prompt):
            raise InputError(f"save() takes an ek.Prompt('name', system=...), not {prompt!r:.80}.")
        about = {"optimization": optimization, "verdict": verdict, "model": model}
        documents = self._store.documents
        with self._store.writing(exclusive=True):
            versions = (documents.get(self._kind, prompt.name) or {"versions": []})["versions"]
            is_newest = versions and Prompt.from_dict(versions[-1]["prompt"]) == prompt
            if not (is_newest and model in (None, versions[-1]["model"])):
                versions.append({"prompt": prompt.to_dict(), "saved_at": now(), **about})
                documents.put(self._kind, prompt.name, {"versions": versions})
        return prompt

    def versions(self, name: str) -> pd.DataFrame:
        """A row for each version of a prompt, the oldest first."""
        return pd.DataFrame(
            {
                "version": number,
                "prompt_version": Prompt.from_dict(saved["prompt"]).version,
                "saved_at": pd.Timestamp(saved["saved_at"]),
                **{key: saved[key] for key in _ABOUT},
            }
            for number, saved in enumerate(self._versions(name), 1)
        )

    def version(self, name: str, number: int) -> Prompt:
        """One version of a prompt. They are numbered from 1."""
        versions = self._versions(name)
        if number not in range(1, len(versions) + 1):
            raise NotFoundError(
                f"The prompt {name!r} has no version {number!r}. Its newest is {len(versions)}."
            )
        return Prompt.from_dict(versions[int(number) - 1]["prompt"])

    def _versions(self, name: str) -> list[dict[str, Any]]:
        self[name]
        return list((self._store.documents.get(self._kind, name) or {})["versions"])

    def _open(self, name: str, document: dict[str, Any]) -> Prompt:
        return Prompt.from_dict(document["versions"][-1]["prompt"])

    def _describe(self, item: Prompt) -> tuple[Any, ...]:
        return item.version, item.system, item.user
