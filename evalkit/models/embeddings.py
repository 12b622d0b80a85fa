"""Texts as vectors: from an ONNX model on this machine, from an endpoint, or from a function."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.core.concurrency import run_sync, work_through
from evalkit.core.errors import EvalkitError, InputError
from evalkit.core.progress import progress
from evalkit.models.caller import LocalCaller
from evalkit.models.model import Model, as_model
from evalkit.stats.clustering import Vectors, normalized
from evalkit.store.deletion_plan import QUOTED_ROWS

Embed = Model | str | os.PathLike[str] | Callable[[list[str]], Any] | None

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_TOKENIZER, _POOLING = "tokenizer.json", "1_Pooling/config.json"
# Of a long text, the start and the end are read: a question comes before a document, or after it.
_HEAD_TOKENS, _TAIL_TOKENS = 56, 40
_BATCH_TOKENS, _TEXTS_AT_ONCE, _MOST_THREADS = 1024, 5000, 8
_TEXTS_PER_CALL, _CALLS_AT_ONCE = 64, 4
_MOST_CACHED = 5000  # The cache keeps a vector as JSON, so many more would take gigabytes.


@dataclass(frozen=True)
class Embedder:
    """One way to embed. Nothing is loaded or sent until it is called.

    Attributes:
        name: What tells it from others, whose vectors cannot be set beside its own.
    """

    name: str
    _embed: Callable[[list[str], Sequence[str]], Any]

    def __call__(self, texts: list[str], row_ids: Sequence[str]) -> Vectors:
        """A unit vector for each text, given with the id of a row that has it."""
        given = self._embed(texts, row_ids)
        try:
            vectors = np.asarray(given, np.float32)
        except (TypeError, ValueError):
            vectors = np.zeros(0, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise InputError(f"{self.name} must give each text a list of numbers of one length.")
        return normalized(vectors)


def embedder_for(embed: Embed, caller: LocalCaller) -> Embedder:
    """What the `embed` argument of `Dataset.topics` means."""
    embed = DEFAULT_MODEL if embed is None else embed
    if isinstance(embed, str | os.PathLike):
        name, folder = os.fspath(embed), Path(embed).expanduser()
        if folder.is_dir():
            # By its last part alone, so that the topics still open on another machine.
            return Embedder(folder.resolve().name, lambda texts, _: _load(folder.resolve())(texts))
        if not isinstance(embed, str) or folder.is_absolute() or name.startswith((".", "~")):
            raise InputError(f"embed= names the folder {name}, which does not exist.")
        if "/" in name:
            return Embedder(name, lambda texts, _: _load(_downloaded(name))(texts))
    if isinstance(embed, str | Model):
        model = as_model(embed)
        return Embedder(model.name, functools.partial(_from_endpoint, model, caller))
    if not callable(embed):
        raise InputError(
            "embed= takes a model's name on Hugging Face, a folder, an ek.Model or a function of "
            f"a list of texts, not {embed!r}."
        )
    name = getattr(embed, "__qualname__", type(embed).__qualname__)
    return Embedder(f"{name}()", lambda texts, _: embed(texts))


def _from_endpoint(
    model: Model, caller: LocalCaller, texts: list[str], row_ids: Sequence[str]
) -> NDArray[Any]:
    caller.check([model])
    parts: dict[int, NDArray[Any]] = {}

    async def ask(start: int) -> None:
        part = slice(start, start + _TEXTS_PER_CALL)
        quoted = {QUOTED_ROWS: list(row_ids[part])}
        scope = caller.scope(table="evaluator_logs", metadata=quoted)
        if len(texts) > _MOST_CACHED:
            scope.cache = None
        parts[start] = np.array(await scope.embed(model, texts[part]), np.float32)
        bar.update(len(texts[part]))

    with progress("Embedding", len(texts), "texts") as bar:
        starts = range(0, len(texts), _TEXTS_PER_CALL)
        run_sync(work_through(iter(starts), ask, _CALLS_AT_ONCE))
    return np.vstack([parts[start] for start in starts])


def _missing_extra() -> EvalkitError:
    return EvalkitError(
        "A local embedding model needs evalkit's `topics` extra: run `pip install onnxruntime "
        'tokenizers huggingface_hub`. Or name an endpoint\'s, as in embed="text-embedding-3-small".'
    )


def _downloaded(name: str) -> Path:
    """The folder of a model from Hugging Face. Once it is here, nothing is asked of the hub."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise _missing_extra() from error
    causes: list[Exception] = []

    def fetch(file: str, is_local: bool) -> Path | None:
        # The hub's own header describes the machine, if it was imported with its telemetry on.
        options: dict[str, Any] = {"headers": {"user-agent": "evalkit"}}
        try:
            return Path(hf_hub_download(name, file, local_files_only=is_local, **options))
        except Exception as error:  # It raises the errors of its HTTP library too.
            causes.append(error)
            return None

    for is_local in (True, False):
        if (tokenizer := fetch(_TOKENIZER, is_local)) and any(fetch(f, is_local) for f in _WEIGHTS):
            fetch(_POOLING, is_local or name == DEFAULT_MODEL)
            return tokenizer.parent
    raise EvalkitError(
        f"Cannot download {name!r} from Hugging Face with a {_TOKENIZER} and a model in ONNX. "
        "Without a connection, copy those into a folder, and give that as embed=. For an "
        f"endpoint's model of this name, give ek.Model({name!r}). The cause: {causes[-1]}"
    )


class _LocalModel:
    """A sentence embedding model in ONNX, with its tokenizer."""

    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, when the library starts.
        try:
            import onnxruntime
            from tokenizers import Tokenizer
        except ImportError as error:
            raise _missing_extra() from error
        onnxruntime.disable_telemetry_events()
        weights = next((folder / file for file in _WEIGHTS if (folder / file).is_file()), None)
        if weights is None or not (folder / _TOKENIZER).is_file():
            raise InputError(f"{folder} must hold {_TOKENIZER} and one of {', '.join(_WEIGHTS)}.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Small batches side by side keep the cores busier.
        try:
            tokenizer: Any = Tokenizer.from_file(str(folder / _TOKENIZER))
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            pooling = json.loads(path.read_bytes()) if (path := folder / _POOLING).exists() else {}
        except Exception as error:  # Neither library has a class for its errors.
            raise InputError(f"Cannot read the model in {folder}. The cause: {error}") from error
        self._takes_first_token = bool(pooling.get("pooling_mode_cls_token"))
        # Both majors are in wide use, since transformers and LiteLLM hold tokenizers below 1.
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._tokenizer = tokenizer

    def __call__(self, texts: list[str]) -> NDArray[Any]:
        vectors: dict[int, NDArray[Any]] = {}
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            with progress("Embedding", len(texts), "texts") as bar:
                for start in range(0, len(texts), _TEXTS_AT_ONCE):
                    batches = self._batches(texts[start : start + _TEXTS_AT_ONCE], start)
                    for batch, found in zip(batches, pool.map(self._run, batches), strict=True):
                        vectors.update(zip(batch, found, strict=True))
                        bar.update(len(batch))
        finally:
            pool.shutdown(cancel_futures=True)
        return np.array([vectors[place] for place in range(len(texts))])

    def _batches(self, texts: list[str], start: int) -> list[dict[int, list[int]]]:
        """Texts' tokens by their place. Those of a batch are as long, so that none is padded."""
        by_length = defaultdict(list)
        for place, text in enumerate(texts, start):
            tokens = self._tokenizer.encode(text).ids
            del tokens[_HEAD_TOKENS:-_TAIL_TOKENS]
            by_length[len(tokens)].append((place, tokens))
        return [
            dict(alike[first : first + _BATCH_TOKENS // length])
            for length, alike in by_length.items()
            for first in range(0, len(alike), _BATCH_TOKENS // length)
        ]

    def _run(self, batch: dict[int, list[int]]) -> NDArray[Any]:
        tokens = np.array(list(batch.values()), np.int64)
        known = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        names = (each.name for each in self._session.get_inputs())
        states = self._session.run(None, {name: known.get(name, 0 * tokens) for name in names})[0]
        if states.ndim == 2:  # The model pools them itself.
            return np.asarray(states)
        return np.array(states[:, 0] if self._takes_first_token else states.mean(axis=1))


_load = functools.lru_cache(maxsize=1)(_LocalModel)
