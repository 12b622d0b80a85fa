"""Small named things, such as saved datasets, each in a JSON file of its own."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.values import clean_text, to_json
from evalkit.store.folder import Folder
from evalkit.store.listing import damaged

_FILE = re.compile(r"[a-z0-9-]*-[0-9a-f]{12}\.json")
_Guard = Callable[[], AbstractContextManager[Any]]


def file_stem(name: str) -> str:
    """A file name for any name: readable, inside its folder, and distinct in any letter case."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "named"
    return f"{slug}-{hashlib.sha256(clean_text(name).encode()).hexdigest()[:12]}"


class Documents:
    """Dicts by kind, which is their folder, and by name."""

    def __init__(self, folder: Folder, reading: _Guard, writing: _Guard) -> None:
        self._folder = folder
        self._reading = reading
        self._writing = writing

    def put(
        self, kind: str, name: str, content: Mapping[str, Any], *, overwrite: bool = True
    ) -> bool:
        """Store a document, and say whether it was: without `overwrite`, a name is taken once."""
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{name!r} cannot be a name in {kind}. Give some text.")
        text = to_json({"name": name, "content": content}).encode()
        with self._writing():
            if overwrite:
                self._folder.write(_path(kind, name), text)
                return True
            with self._folder.exclusive():
                if is_new := self.get(kind, name) is None:
                    self._folder.write(_path(kind, name), text)
                return is_new

    def get(self, kind: str, name: str) -> dict[str, Any] | None:
        """A document, or None if there is none of that name."""
        found = self._load(_path(kind, name)) if isinstance(name, str) else None
        return found[1] if found else None

    def all(self, kind: str) -> dict[str, dict[str, Any]]:
        """Every document of a kind, in order of name."""
        with self._reading():
            files = filter(_FILE.fullmatch, self._folder.sizes(kind))
        found = filter(None, (self._load(f"{kind}/{file}") for file in files))
        return dict(sorted(found, key=lambda item: item[0]))

    def delete(self, kind: str, name: str) -> None:
        """Remove a document, if there is one, and its attachments."""
        with self._writing():
            for path in (_path(kind, name), *self.attachments(kind, name)):
                self._folder.remove(path)

    def attachments(self, kind: str, name: str) -> list[str]:
        """The paths of the files that belong to a document: `<its file's stem>-<anything>`."""
        prefix = f"{file_stem(name)}-"
        return [f"{kind}/{file}" for file in self._folder.sizes(kind) if file.startswith(prefix)]

    def _load(self, path: str) -> tuple[str, dict[str, Any]] | None:
        with self._reading():
            if (text := self._folder.read(path)) is None:
                return None
        try:
            document = json.loads(text)
            return document["name"], document["content"]
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self._folder, path) from error


def _path(kind: str, name: str) -> str:
    return f"{kind}/{file_stem(name)}.json"
