"""The text in `metrics.evaluator`, which tells like measurements from unlike ones.

It changes with whatever can change a score: settings, the judge, a function's code, and the
constants, data and helpers that the code reads. It does not change with comments, layout,
annotations, the process or the Python version.

Where a value may differ from one process to the next, it is left out. Counting it would part
scores that are alike for good, whereas a comparison still notices an edit that is missed here.
"""

import array
import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from evalkit.evaluators.expression import Sql
from evalkit.evaluators.protocol import Evaluator, FunctionEvaluator, is_built_in, snake_case
from evalkit.evaluators.source import (
    ATTRIBUTE_LOADS,
    MUTATORS,
    attribute_names,
    changed_globals,
    changed_names,
    definition_of,
    instructions_of,
    nested_code,
    outside_values,
    source_of,
    syntax_text,
)
from evalkit.models.model import Model

_SETTING_CHARACTERS = 40
_MAX_DEPTH = 20
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Installed code is followed call by call, until a further step would pass this many functions.
_MOST_INSTALLED_FUNCTIONS = 100
# Installed packages that are known by name alone, like the standard library: an upgrade of one
# is not a new way of measuring.
_PLATFORM = sys.stdlib_module_names | {
    *("evalkit", "numpy", "pandas", "scipy", "pyarrow", "duckdb", "polars", "torch"),
    *("pydantic", "jsonschema", "regex", "yaml", "tqdm", "ray", "pytest", "_pytest"),
    *("openai", "anthropic", "google", "azure", "boto3", "litellm"),
    *("requests", "httpx", "httpx2", "aiohttp"),
}
# The methods that Python calls for `x(...)`, `in`, `x[...]`, `for` and `len`.
_IMPLICIT = frozenset({"__call__", "__contains__", "__getitem__", "__iter__", "__len__"})
_NO_MEMBERS = frozenset({""})
_SCALARS = {str, int, float, bool, type(None)}
# A new key is not a new way of measuring.
_CREDENTIAL = re.compile(r"api_?key|secret|password|(auth|access|api|hf)_token", re.IGNORECASE)


class _Trail(NamedTuple):
    """The way by which a value was reached.

    Attributes:
        within: The ids of the values that hold it.
        names: The attributes that the code on the way uses. Of an object, only those count.
        installed: Takes the installed functions that are met, which are read afterwards.
    """

    within: tuple[int, ...]
    names: frozenset[str]
    installed: set[FunctionType]


class _Code(NamedTuple):
    """A function that is read wherever it is from."""

    function: Any


class _Members(NamedTuple):
    """An object with the members that count, which need not be looked for again."""

    owner: Any
    members: dict[str, Any]


def identify(
    evaluator: Evaluator, judge: Model | None, interpret: Callable[..., Any] | None
) -> str:
    """Such as `relevance(judge=gpt-5-mini)#1f0c9a7be2d4`. The digest covers what is cut short."""
    cls = type(evaluator)
    settings = _given_settings(evaluator)
    if isinstance(evaluator, FunctionEvaluator):
        function = evaluator.function
        code: Any = _Code(function) if isinstance(function, FunctionType) else function
        if _is_installed(type(function).__call__):
            code = [type(function).__name__, _object_parts(function)]
    elif is_built_in(evaluator):
        code = [cls.__name__, getattr(evaluator, "criteria", None)]
        if validators := _validators(getattr(evaluator, "_model", None)):  # A `JsonSchema`'s.
            code.append(validators)
        # A judge is the same whether it was given to the evaluator or to the evaluation.
        settings = {
            name: value for name, value in settings.items() if name not in ("judge", "model")
        }
    else:
        code = evaluator.function
        # Text could be a key, so a user's own class shows only its numbers.
        settings = {
            name: value
            for name, value in _settings(settings, _changed_attributes(cls)).items()
            if isinstance(value, int | float) and not _CREDENTIAL.search(name)
        }
    code = [code, *versions] if (versions := _versions(cls)) else code
    # Examples are rows' text, which must not stay behind in every score when the rows are deleted.
    counted = {"examples": len(settings["examples"])} if _has_examples(evaluator) else {}
    shown = [f"{name}={_shown(value)}" for name, value in (settings | counted).items()]
    shown += [f"judge={judge.label}"] if judge else []
    shown += ["interpreted"] if interpret else []
    content = _with_installed_code([code, settings, judge, interpret])
    return (
        f"{evaluator.name}({', '.join(shown)})#{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    )


def code_digest(function: Callable[..., Any]) -> str:
    """A digest of a function's code, and of the constants, data and helpers that it reads."""
    code = _Code(function) if isinstance(function, FunctionType) else function
    return hashlib.sha256(_with_installed_code(code).encode()).hexdigest()[:12]


def same_name(identity: str | None, evaluator: Evaluator) -> bool:
    """Whether a stored identity belongs to some version of this evaluator."""
    return identity is not None and identity.startswith(f"{evaluator.name}(")


def as_code(
    evaluator: Evaluator, judge: Model | None, interpret: Callable[..., Any] | None
) -> tuple[str, str]:
    """The evaluator as a user would type it, and the other arguments that `evaluate` would take."""
    cls = type(evaluator)
    if isinstance(evaluator, FunctionEvaluator):
        name = getattr(evaluator.function, "__name__", "")
        code = name if name.isidentifier() else evaluator.name
        code = code if code == evaluator.name else f"ek.evaluator({code}, name={evaluator.name!r})"
    elif is_built_in(evaluator):
        settings = _given_settings(evaluator)
        settings.pop("judge", None)
        if evaluator.name != (cls.name or snake_case(cls.__name__)) or isinstance(evaluator, Sql):
            settings["name"] = evaluator.name
        if model := getattr(evaluator, "_model", None):
            settings["schema"] = model
        if len(ascii(settings.get("text"))) > _SETTING_CHARACTERS:  # It may be a key to look for.
            settings["text"] = ...
        if _has_examples(evaluator):
            settings["examples"] = ...
        code = f"ek.{cls.__name__}({', '.join(f'{n}={_typed(v)}' for n, v in settings.items())})"
    else:
        code = f"{cls.__name__}({'...' * bool(_given_settings(evaluator))})"
    options = {"judge": judge, "interpret": interpret}
    return code, "".join(f", {name}={_typed(value)}" for name, value in options.items() if value)


def _has_examples(evaluator: Evaluator) -> bool:
    return is_built_in(evaluator) and bool(getattr(evaluator, "examples", None))


def _typed(value: Any) -> str:
    if isinstance(value, Model):
        is_plain = value.identity == Model(value.name).identity
        return repr(value.name) if is_plain else f"ek.Model({value.name!r}, ...)"
    if isinstance(value, re.Pattern):
        is_plain = value.flags == re.compile(value.pattern).flags
        return repr(value.pattern) if is_plain else f"re.compile({value.pattern!r}, {value.flags})"
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "..."
    return "..." if value is ... or len(repr(value)) > 10 * _SETTING_CHARACTERS else repr(value)


def _given_settings(evaluator: Evaluator) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(evaluator).items()
        if name != "name" and not name.startswith("_")
        if not _is_default(type(evaluator), name, value)
    }


def _versions(cls: type) -> list[int]:
    """The versions of the built-ins that a class is or extends, of those that have had several."""
    ours = (base for base in cls.__mro__ if base.__module__.startswith("evalkit.evaluators."))
    return [version for base in ours if (version := vars(base).get("version"))]


def _is_default(cls: type, name: str, value: Any) -> bool:
    # Leaving out defaults lets a built-in gain an option without disowning its stored scores.
    return hasattr(cls, name) and _describe(value) == _describe(getattr(cls, name))


def _shown(value: Any) -> str:
    if isinstance(value, Model):
        return value.label
    text = getattr(value, "__name__", None) or _describe(value)
    return text if len(text) <= _SETTING_CHARACTERS else text[: _SETTING_CHARACTERS - 1] + "…"


def _with_installed_code(value: Any) -> str:
    """A value's description, then that of the installed functions which it uses, each once."""
    met: set[FunctionType] = set()
    content = _describe(value, _Trail((), frozenset(), met))
    packages = set(map(_package, met))
    read: dict[FunctionType, str] = {}
    while new := {function for function in met - read.keys() if _package(function) in packages}:
        if read and len(read) + len(new) > _MOST_INSTALLED_FUNCTIONS:
            break
        for function in new:
            parts = [function.__qualname__, _Code(function)]
            read[function] = _describe(parts, _Trail((), frozenset(), met))
    return content + "".join(sorted(read.values()))


def _describe(value: Any, trail: _Trail | None = None) -> str:
    """A value as text that is the same in every process. Opaque objects give only their type."""
    trail = trail or _Trail((), frozenset(), set())
    if id(value) in trail.within or len(trail.within) > _MAX_DEPTH:
        return "..."
    trail = trail._replace(within=(*trail.within, id(value)))
    inner = functools.partial(_describe, trail=trail)
    match value:
        case _Code():
            return _describe_function(value.function, trail._replace(within=trail.within[:-1]))
        case _Members(owner, members):
            return f"[{_describe(owner, trail._replace(names=_NO_MEMBERS))}, {inner(members)}]"
        case enum.Enum():
            return inner(value.value)
        case np.generic():
            return inner(value.item())
        case type() if hasattr(value, "model_json_schema"):  # A pydantic model.
            with contextlib.suppress(Exception):  # One with arbitrary types has no schema.
                return inner([value.__name__, value.model_json_schema(), *_validators(value)])
        case type() if versions := _versions(value):
            return inner([value.__name__, *versions])
        case float() if value.is_integer():
            return str(int(value))
        case None | int() | float() | str() | bytes() | Decimal() | date() | timedelta() | range():
            return ascii(value)
        case Fraction() | complex() | time() | bytearray() | array.array():
            return ascii(value)
        case PurePath() if value.suffix:  # Its folder may differ between machines.
            return ascii(value.name)
        case re.Pattern():
            return inner([value.pattern, value.flags])
        case Model():
            return value.identity
        case list() | tuple() | deque() | UserList() | KeysView() | ValuesView():
            return f"[{', '.join(map(inner, value))}]"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(inner, value)))}}}"
        case dict() | MappingProxyType() | UserDict() | ChainMap():
            pairs = sorted(f"{inner(key)}: {inner(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case functools.partial():
            return inner([value.func, value.args, value.keywords])
        case FunctionEvaluator():
            return inner(value.function)
        case MethodType():
            names = _names_used(value.__func__)
            parts = [value.__func__, _object_parts(value.__self__, names)]
            return _describe(parts, trail._replace(names=trail.names | names))
        case FunctionType() if _is_users(value):
            return _describe_function(value, trail)
        case FunctionType() if _is_installed(value):
            trail.installed.add(value)
    if (digest := _data_digest(value)) is not None:
        return digest
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and _is_frozen(value):
        return inner([getattr(value, field.name) for field in dataclasses.fields(value)])
    if callable(value) and not isinstance(value, type):
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return inner(wrapped)
        if isinstance(value, Evaluator) or _is_users(type(value).__call__):
            names = trail.names | _names_used(type(value).__call__)
            parts = [type(value).__name__, _object_parts(value)]
            return _describe(parts, trail._replace(names=names))
    name = str(inspect.getattr_static(value, "__name__", None) or _type_name(value))
    members = {} if trail.names is _NO_MEMBERS else _members(value, frozenset(), trail.names)
    return f"[{name}, {inner(members)}]" if members else name


def _describe_function(function: FunctionType, trail: _Trail) -> str:
    names = _names_used(function)
    return _describe(_function_parts(function, names), trail._replace(names=names))


def _data_digest(value: Any) -> str | None:
    """A digest of an array or a table, which is the same for the same content."""
    parts: list[Any]
    if isinstance(value, pd.DataFrame):
        parts = [value.index, *([name, column.to_numpy()] for name, column in value.items())]
    elif isinstance(value, pd.Series):
        parts = [value.index, value.to_numpy()]
    elif isinstance(value, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        parts = [value.to_pylist()]
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufcmM":
        parts = [value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).hexdigest()]
    elif isinstance(value, np.ndarray):
        items = value.ravel().tolist()
        parts = [value.shape, ascii(items) if set(map(type, items)) <= _SCALARS else items]
    elif not isinstance(value, type) and hasattr(
        type(value), "__array__"
    ):  # Such as polars or torch.
        try:
            parts = [np.asarray(value), list(getattr(value, "columns", ()))]
        except Exception:  # It is on a GPU, say.
            return None
    else:
        return None
    return hashlib.sha256(_describe(parts).encode()).hexdigest()


def _validators(model: Any) -> list[Any]:
    """The functions by which a pydantic model checks more than its schema says."""
    found = getattr(model, "__pydantic_decorators__", None)
    checks = [*found.field_validators.values(), *found.model_validators.values()] if found else []
    return [getattr(check.func, "__func__", check.func) for check in checks]


def _is_frozen(value: Any) -> bool:
    return bool(value.__dataclass_params__.frozen) and not callable(value)


def _type_name(value: Any) -> str:
    named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    return getattr(named, "__name__", type(value).__name__)


def _is_users(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return _is_users_file(function.__globals__.get("__name__"), function.__code__.co_filename)


def _is_users_module(module: ModuleType) -> bool:
    path = vars(module).get("__file__")
    return path is not None and _is_users_file(module.__name__, path)


def _is_users_file(module: str | None, path: str) -> bool:
    ours = str(module).partition(".")[0] == "evalkit"
    return not ours and not path.startswith((*_LIBRARIES, "<frozen"))


def _is_installed(code: Any) -> bool:
    """Whether a function, a class or a module comes from a package other than `_PLATFORM`."""
    if isinstance(code, FunctionType):
        path = code.__code__.co_filename
    elif isinstance(code, type | ModuleType):
        module = sys.modules.get(code.__module__) if isinstance(code, type) else code
        path = getattr(module, "__dict__", {}).get("__file__") or ""
    else:
        return False
    return path.startswith(_LIBRARIES) and _package(code) not in _PLATFORM


def _is_read(function: Any) -> bool:
    """Whether something is a function whose code counts."""
    return isinstance(function, FunctionType) and (_is_users(function) or _is_installed(function))


def _package(code: FunctionType | type | ModuleType) -> str:
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__")).partition(".")[0]
    return (code.__module__ if isinstance(code, type) else code.__name__).partition(".")[0]


def _is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    # A notebook's module has no file, and a script that was run from a path has no module.
    return module is None or module.__name__ == "__main__" or _is_users_module(module)


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    # What dataclasses and the like generate differs between Python versions.
    return {
        name: item
        for name, item in members.items()
        if _is_users(item) and (name == "__call__" or not name.startswith("__"))
    }


def _unwrapped(member: Any) -> Any:
    """The function behind a property, a static method or the like."""
    match member:
        case staticmethod() | classmethod():
            return member.__func__
        case property():
            return member.fget
        case functools.cached_property():
            return member.func
    return member


def _changed_attributes(cls: type) -> set[str]:
    """The state that an object's methods keep, which is no setting."""
    changed: set[str] = set()
    for name, item in (pair for base in cls.__mro__ for pair in vars(base).items()):
        method = _unwrapped(item)
        if _is_read(method) and (name in _IMPLICIT or not name.startswith("__")):
            changed |= changed_names(method.__code__)
    return {name.removeprefix("self.") for name in changed}


def _own_attributes(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, less what its cached properties have put there so far."""
    own = vars(value) if inspect.getattr_static(value, "__dict__", None) else {}
    cached = functools.cached_property
    return {n: v for n, v in own.items() if not isinstance(getattr(type(value), n, None), cached)}


def _object_parts(instance: Any, names: frozenset[str] = frozenset()) -> list[Any]:
    """An object's methods and settings, less the state that its methods keep."""
    cls = type(instance)
    attributes = {**vars(cls), **_own_attributes(instance)}
    if isinstance(instance, Evaluator) and is_built_in(instance) and not _has_examples(instance):
        attributes.pop("examples", None)  # Stored digests of functions that call it lack the name.
    methods, settings = _methods(cls), _settings(attributes, _changed_attributes(cls))
    # What it inherits, and what stands behind its properties and slots.
    others = {
        name: member
        for name, member in _members(instance, frozenset(), names).items()
        if member is not methods.get(name.strip(), attributes.get(name.strip()))
    }
    return [methods, settings, others] if others else [methods, settings]


def _members(value: Any, named: frozenset[str], nearby: frozenset[str]) -> dict[str, Any]:
    """The settings and methods of an object or a class that code uses, such as `config.limit`.

    Args:
        value: The object or class.
        named: The attributes that the function which reads it uses.
        nearby: Those that its helpers use. What the object's methods use is added to them.
    """
    cls = value if isinstance(value, type) else type(value)
    own = _own_attributes(value)
    arrays = {name: item for name, item in own.items() if isinstance(item, np.ndarray)}
    is_users = _is_users_class(cls) or cls is SimpleNamespace
    if isinstance(value, ModuleType | FunctionType) or _package(cls) == "evalkit":
        return {}
    if not is_users and not _is_installed(cls):
        return arrays  # Those of a sparse matrix, say.
    found = _reached(value, {*named, *nearby, *_IMPLICIT})
    if value is cls:
        if found and all(inspect.isfunction(getattr(cls, name, None)) for name in named & {*found}):
            found |= _reached(cls, {"__init__", "__post_init__"})  # The code makes an instance.
    elif is_users:
        if not found and (cls is SimpleNamespace or _has_fields(cls)):
            found = dict(own)  # It is used whole.
        for name in _computed_attributes(cls) - named:
            if type(found.get(name)) in _SCALARS:
                found.pop(name, None)
    else:  # Of what a library keeps in an object, only its arguments and its arrays are stable.
        given = getattr(_constructor(cls), "co_varnames", ())
        found = {n: item for n, item in found.items() if n not in own or n.lstrip("_") in given}
        found |= arrays
    if is_users:  # What it inherits from Python or from evalkit is known by its name.
        inherited = {n: inspect.getattr_static(value, n, None) for n in named - found.keys()}
        found |= {n: _unwrapped(item) for n, item in inherited.items() if item is not None}
    # A space keeps a method such as `__contains__` from being taken for Python's own data.
    found = {f" {n}" if n.startswith("__") and _is_read(m) else n: m for n, m in found.items()}
    return _settings(found, _changed_attributes(cls))


def _reached(value: Any, names: set[str]) -> dict[str, Any]:
    """These attributes of an object, and those that the methods among them use in turn."""
    found: dict[str, Any] = {}
    pending, seen = set(names), set()
    while pending:
        seen.add(name := pending.pop())
        for key, member in _lookup(value, name):
            found[key] = member
            pending |= _names_used(member) - seen
    return found


def _lookup(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """An attribute, if it is not evalkit's or Python's own, and the methods behind `super()`."""
    cls = value if isinstance(value, type) else type(value)
    owners = [base for base in cls.__mro__ if name in vars(base)]
    declared = vars(owners[0])[name] if owners else None
    if value is not cls and not isinstance(declared, functools.cached_property):
        member = inspect.getattr_static(value, name, None)
        if isinstance(member, MemberDescriptorType):  # A slot.
            member = getattr(value, name, None)
        if member is not declared:
            yield name, member
            return
    for depth, owner in enumerate(owners):
        # What dataclasses generate differs between Python versions.
        is_generated = name == "__init__" and dataclasses.is_dataclass(owner)
        if is_generated or not (_is_users_class(owner) or _is_installed(owner)):
            return
        yield name + "'" * depth, (member := _unwrapped(vars(owner)[name]))
        if not isinstance(member, FunctionType) or "super" not in member.__code__.co_names:
            return


def _constructor(cls: type) -> CodeType | None:
    return getattr(inspect.getattr_static(cls, "__init__"), "__code__", None)


def _has_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or hasattr(cls, "model_json_schema")


def _computed_attributes(cls: type) -> set[str]:
    """What `__init__` gets from a call, which may be a time, a port or a temporary folder."""
    code = _constructor(cls)
    definition = code and definition_of(code)
    return {
        target.attr
        for node in (ast.walk(definition) if definition else ())
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and any(isinstance(part, ast.Call) for part in ast.walk(node))
        for target in ast.walk(node)
        if isinstance(target, ast.Attribute) and isinstance(target.ctx, ast.Store)
    }


def _settings(values: Mapping[str, Any], changed: set[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if name not in changed and not name.startswith("__")
        if not (_CREDENTIAL.search(name) and isinstance(value, str | bytes | None))
    }


def _function_parts(function: FunctionType, nearby: frozenset[str]) -> list[Any]:
    """A function's code and what it reads from outside, less counters and lists that it fills."""
    code = function.__code__
    instructions = instructions_of(code)
    outside = outside_values(function)
    used = attribute_names(code)
    for name, value in list(outside.items()):
        if isinstance(value, ModuleType) and _is_users_module(value):
            outside[name] = {key: item for key, item in vars(value).items() if key in used}
        elif isinstance(value, ModuleType):
            outside[name] = _taken_from(value, name, instructions) or value
        elif _is_installed(function) and isinstance(value, type):
            outside[name] = value.__name__  # From class to class, a whole library would be read.
        elif members := _members(value, used, nearby):
            outside[name] = _Members(value, members)
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    outside |= {each.name: each.default for each in parameters if each.default is not each.empty}
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    changed = changed_names(code) | {step.argval for step in instructions if step.opname in stores}
    if _is_installed(function):  # A library's caches are filled by others of its functions.
        changed |= changed_globals(source_of(code))
    read = _settings(outside, changed)
    if (node := definition_of(code)) is not None:
        body: Any = syntax_text([node.args, node.body])
    else:  # Typed at a bare prompt. Bytecode has no comments either, but varies by version.
        body = [[part.co_code, part.co_names, part.co_consts] for part in nested_code(code)]
        if used & MUTATORS or any(step.opname == "STORE_SUBSCR" for step in instructions):
            read = {name: value for name, value in read.items() if not _is_mutable(value)}
    return [body, read]


def _names_used(function: Any) -> frozenset[str]:
    """The attributes that a function uses, and that the user's helpers which it calls do."""
    pending = [function] if _is_read(function) else []
    functions = []
    while pending:
        functions.append(each := pending.pop())
        pending += [f for f in outside_values(each).values() if _is_users(f) and f not in functions]
    return frozenset().union(*(attribute_names(each.__code__) for each in functions))


def _taken_from(
    module: ModuleType, name: str, instructions: Iterable[dis.Instruction]
) -> dict[str, Any]:
    """What code takes from an installed module, as in `name.metrics.score`, and from evalkit."""
    taken: dict[str, Any] = {}
    value: Any = None
    for step in instructions:
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval == name:
            value = module
        elif step.opname in ATTRIBUTE_LOADS and isinstance(value, ModuleType):
            if not (_is_installed(module) or _package(module) == "evalkit"):
                break
            key, value = f"{value.__name__}.{step.argval}", getattr(value, step.argval, None)
            if _is_installed(module) or (isinstance(value, type) and _versions(value)):
                taken[key] = value
        else:
            value = None
    return taken


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | set | Mapping)
