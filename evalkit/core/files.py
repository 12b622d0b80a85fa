"""Images, PDFs and audio, and the references that stand for them in stored rows.

A row never holds a file's bytes. It holds a reference, which is a text with the file's media type
and hash, and the workspace keeps the bytes once under that hash.
"""

import base64
import binascii
import functools
import hashlib
import io
import mimetypes
import os
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

import filetype

from evalkit.core.errors import InputError, NotFoundError

MAX_BYTES = 256 << 20
PREFIX = "evalkit-file:"
# Every reference has this. It starts with a rare character, and so is found several times as fast.
MARK = "-file:"
_MEDIA_TYPE = r"[\w.+-]+/[\w.+-]+"
REFERENCE = re.compile(rf"{PREFIX}({_MEDIA_TYPE});sha256,([0-9a-f]{{64}})")
_DATA_URL = re.compile(rf"data:({_MEDIA_TYPE})(?:;[\w.+-]+=[\w.+-]+)*;base64,")
SHORTEST = 24  # No shorter text holds a file.
STARTS = (PREFIX, "data:")  # How a text that is a file begins.
# In JSON text: a string that is a data URL, or that is bare base64 under a key which providers use.
_BARE_KEY = r'"(?:data|bytes|base64|file_data|b64_json|result|content)": ?'
_ALWAYS_BARE = ('"data"', '"bytes"', '"base64"', '"b64_json"')
_BASE64 = r"[A-Za-z0-9+/_\\-]{%d,}+=*"
_JSON_DATA_URL = re.compile(rf'"(?<!\\")(data:[^",]{{3,200}};base64,{_BASE64 % 4})"')
_JSON_BARE = re.compile(rf'({_BARE_KEY})"({_BASE64 % 60})"')
# With this, a bulk import chooses in SQL the JSON that may have bare base64.
MAY_BE_BARE = rf'{_BARE_KEY}"[A-Za-z0-9+/_\\-]{{60}}'
_JSON_REFERENCE = re.compile(rf'({_BARE_KEY})?"(?<!\\")({REFERENCE.pattern})"')
# Two spellings of one type, of which providers take only the second.
_USUAL_TYPES = {"audio/x-wav": "audio/wav", "audio/x-flac": "audio/flac", "image/jpg": "image/jpeg"}


class FileSource(Protocol):
    """Somewhere that keeps files by their hash: a workspace."""

    def read_file(self, sha256: str) -> bytes | None: ...


# A hash names the same bytes wherever they are kept, so any open workspace may supply them. That
# lets cases that were read from one workspace be run in another.
sources: weakref.WeakSet[FileSource] = weakref.WeakSet()


class _Content:
    """Bytes that a live `File` holds, findable by their hash for as long as it does."""

    def __init__(self, data: bytes) -> None:
        self.data = data


_in_memory: weakref.WeakValueDictionary[str, _Content] = weakref.WeakValueDictionary()


class File:
    """An image, a PDF, audio or any other file, as a part of a case or of an answer.

    >>> case = {"input": ["Read this invoice.", ek.File("invoice.pdf")], "expected": "118.00"}

    Args:
        source: A path, the bytes, or a PIL image.
        media_type: Such as "image/png"; by default it is told from the content or the name.

    Attributes:
        media_type: What kind of file it is.
        sha256: The hash of its bytes, under which a workspace stores it.
    """

    __slots__ = ("_content", "media_type", "sha256")

    def __init__(self, source: str | os.PathLike[str] | bytes | Any, media_type: str | None = None):
        data = _bytes_of(source)
        media_type = media_type or filetype.guess_mime(data)
        if media_type is None and isinstance(source, str | os.PathLike):  # Text has no signature.
            media_type = mimetypes.guess_type(source)[0]
        if not (isinstance(media_type, str) and re.fullmatch(_MEDIA_TYPE, media_type)):
            raise InputError(
                "It is not clear what kind of file this is. Say so, as in "
                "ek.File(..., media_type='image/png')."
            )
        self.media_type: str = _USUAL_TYPES.get(media_type.lower(), media_type.lower())
        self.sha256 = hashlib.sha256(data).hexdigest()
        self._content: _Content | None = _in_memory.setdefault(self.sha256, _Content(data))

    @classmethod
    def of(cls, value: Any, media_type: str | None = None) -> Self | None:
        """The file in a reference, a data URL or, given its type, base64; else None."""
        if isinstance(value, cls):
            return value
        if isinstance(value, bytes):
            return cls(value, media_type) if media_type else None
        if not isinstance(value, str):
            return None
        if found := REFERENCE.fullmatch(value):
            file = cls.__new__(cls)
            file.media_type, file.sha256 = found.groups()
            file._content = _in_memory.get(file.sha256)
            return file
        if found := _DATA_URL.match(value):
            media_type, value = found[1], value[found.end() :]
        if media_type is None or not re.fullmatch(_MEDIA_TYPE, media_type):
            return None
        try:  # Google's SDK writes the alphabet for URLs, and some writers leave out the padding.
            padded = value + "=" * (-len(value) % 4)
            return cls(base64.b64decode(padded, altchars=b"-_", validate=True), media_type)
        except (binascii.Error, ValueError):
            return None

    @property
    def data(self) -> bytes:
        """Its bytes. Those of a stored file are read from its workspace."""
        if content := self._content or _in_memory.get(self.sha256):
            return content.data
        for source in list(sources):
            if (data := source.read_file(self.sha256)) is not None:
                return data
        raise NotFoundError(
            f"No open workspace has the file {self!r}. Open the one that it was stored in."
        )

    @property
    def reference(self) -> str:
        """The text that stands for it in a stored row."""
        return f"{PREFIX}{self.media_type};sha256,{self.sha256}"

    def base64(self) -> str:
        """Its bytes in base64.

        >>> source = {"type": "base64", "media_type": file.media_type, "data": file.base64()}
        """
        return base64.b64encode(self.data).decode()

    def data_url(self) -> str:
        """Its media type and bytes as a `data:` URL.

        >>> part = {"type": "image_url", "image_url": {"url": file.data_url()}}
        """
        return f"data:{self.media_type};base64,{self.base64()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.reference == other.reference

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.data, self.media_type)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"File({self.media_type}, {self.sha256[:8]})"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        shown = self.media_type in ("image/png", "image/jpeg", "image/gif")
        return {self.media_type: self.base64()} if shown else {}


def to_references(text: str, is_json: bool) -> tuple[str, list[File]]:
    """A stored text with a reference for each file in base64, and all the files it refers to.

    Only a whole value is a file. A data URL amid other words is part of what was said.
    """
    if not is_json:
        file = File.of(text) if text.startswith(STARTS) else None
        return (file.reference, [file]) if file else (text, [])
    has_reference, has_data_url = _holds(text, PREFIX), _holds(text, ";base64,")
    if not (has_reference or has_data_url or _JSON_BARE.search(text)):
        return text, []
    files: list[File] = []

    def reference(file: File | None, original: str, before: str = "") -> str:
        files.extend([file] if file else [])
        return f'{before}"{file.reference}"' if file else original

    def bare(found: re.Match[str]) -> str:
        data = found[2].replace("\\/", "/")
        # Signatures and vectors are base64 too, but do not begin as a file does.
        start = File.of(data[:4096], "application/octet-stream")
        media_type = filetype.guess_mime(start.data) if start else None
        return reference(File.of(data, media_type), found[0], found[1])

    if has_reference:
        files += filter(None, (File.of(found[0]) for found in REFERENCE.finditer(text)))
    if has_data_url:
        text = _JSON_DATA_URL.sub(
            lambda m: reference(File.of(m[1].replace("\\/", "/")), m[0]), text
        )
    return _JSON_BARE.sub(bare, text), files


def to_inline(text: str) -> str:
    """The inverse of `to_references`: a text that holds its files, where they can be found."""
    if not _holds(text, PREFIX):
        return text

    def inline(reference: str, is_bare: bool) -> str:
        file = File.of(reference)
        try:
            return reference if file is None else file.base64() if is_bare else file.data_url()
        except NotFoundError:
            return reference

    def in_json(found: re.Match[str]) -> str:
        key = found[1] or ""
        return f'{key}"{inline(found[2], key.startswith(_ALWAYS_BARE))}"'

    return inline(text, False) if text.startswith(PREFIX) else _JSON_REFERENCE.sub(in_json, text)


def is_only_words(text: str) -> bool:
    """Whether `to_references` would find nothing in a long text, in whatever JSON it stood."""
    may_be_base64 = re.fullmatch(r"[A-Za-z0-9+/_=\r\n-]*", text[-200:])
    return not (may_be_base64 or _holds(text, PREFIX))


def _holds(text: str, part: str) -> bool:
    return text.rfind(part) >= 0  # In a long text, five times as fast as `in`.


def with_files(value: Any) -> Any:
    """Data that was read from JSON, with a `File` for each reference."""
    if isinstance(value, dict):
        return {key: with_files(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_files, value))
    is_reference = isinstance(value, str) and value.startswith(PREFIX)
    return (File.of(value) or value) if is_reference else value


def paths_as_files(value: Any) -> Any:
    """A value with a `File` for each `Path` to one."""
    if type(value) is dict:
        return {key: paths_as_files(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(paths_as_files, value))
    if isinstance(value, Path):
        with suppress(InputError):  # A folder, say, which only a target can make sense of.
            return File(value)
    return value


def is_image(value: object) -> bool:
    """Whether a value is a PIL image. If PIL was never imported, none is."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def file_of_image(image: Any) -> File:
    """A PIL image as a file. It is encoded once, and kept for as long as the image lives."""
    if id(image) not in _of_images:
        _of_images[id(image)] = File(image)
        weakref.finalize(image, _of_images.pop, id(image), None)
    return _of_images[id(image)]


_of_images: dict[int, File] = {}


def _bytes_of(source: Any) -> bytes:
    if is_image(source):
        buffer = io.BytesIO()
        source.convert("RGB" if source.mode in ("CMYK", "YCbCr") else source.mode).save(
            buffer, "PNG"
        )
        return buffer.getvalue()
    if isinstance(source, bytes | bytearray | memoryview):
        size, read = len(source), functools.partial(bytes, source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not os.path.isfile(path):  # noqa: PTH113  # Path's own raises for a very long name.
            raise InputError(
                f"There is no file {str(source)[:200]!r}. ek.File takes a path, or the bytes."
            )
        size, read = path.stat().st_size, functools.partial(path.read_bytes)
    else:
        raise InputError(f"ek.File takes a path, bytes or a PIL image, not {source!r:.80}.")
    if size > MAX_BYTES:
        raise InputError(f"A file may have {MAX_BYTES >> 20} MiB, and this has {size >> 20} MiB.")
    return read()
