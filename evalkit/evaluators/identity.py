"""The text in `metrics.evaluator`, which tells like measurements from unlike ones.

It changes with whatever can change a score: settings, the judge, a function's code, and the
constants and helpers that the code reads. It does not change with comments, layout, annotations,
the process or the Python version.
"""

import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from datetime import date, timedelta
from decimal import Decimal
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from evalkit.evaluators.protocol import Evaluator, FunctionEvaluator, is_built_in
from evalkit.models.model import Model

_SETTING_CHARACTERS = 40
_MAX_DEPTH = 20
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NOT_BEHAVIOUR = {"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind"}
# A new key is not a new way of measuring.
_CREDENTIAL = re.compile(r"api_?key|secret|password|(auth|access|api|hf)_token", re.IGNORECASE)
_MUTATORS = {
    *("add", "append", "clear", "discard", "extend", "insert"),
    *("pop", "popitem", "remove", "setdefault", "update"),
}


def identify(
    evaluator: Evaluator, judge: Model | None, interpret: Callable[..., Any] | None
) -> str:
    """Such as `relevance(judge=gpt-5-mini)#1f0c9a7be2d4`. The digest covers what is cut short."""
    cls = type(evaluator)
    settings = {
        name: value
        for name, value in vars(evaluator).items()
        if name != "name" and not name.startswith("_") and not _is_default(cls, name, value)
    }
    if isinstance(evaluator, FunctionEvaluator):
        function = evaluator.function  # Read even if it was installed, unlike its helpers.
        code: Any = _function_parts(function) if isinstance(function, FunctionType) else function
    elif is_built_in(evaluator):
        code = [cls.__name__, getattr(evaluator, "criteria", None)]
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
    shown = [f"{name}={_shown(value)}" for name, value in settings.items()]
    shown += [f"judge={judge.label}"] if judge else []
    shown += ["interpreted"] if interpret else []
    content = _describe([code, settings, judge, interpret], ())
    return (
        f"{evaluator.name}({', '.join(shown)})#{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    )


def same_name(identity: str | None, evaluator: Evaluator) -> bool:
    """Whether a stored identity belongs to some version of this evaluator."""
    return identity is not None and identity.startswith(f"{evaluator.name}(")


def _is_default(cls: type, name: str, value: Any) -> bool:
    # Leaving out defaults lets a built-in gain an option without disowning its stored scores.
    return hasattr(cls, name) and _describe(value, ()) == _describe(getattr(cls, name), ())


def _shown(value: Any) -> str:
    if isinstance(value, Model):
        return value.label
    text = getattr(value, "__name__", None) or _describe(value, ())
    return text if len(text) <= _SETTING_CHARACTERS else text[: _SETTING_CHARACTERS - 1] + "…"


def _describe(value: Any, within: tuple[int, ...]) -> str:
    """A value as text that is the same in every process. Opaque objects give only their type."""
    if id(value) in within or len(within) > _MAX_DEPTH:
        return "..."
    inner = functools.partial(_describe, within=(*within, id(value)))
    match value:
        case enum.Enum():
            return inner(value.value)
        case np.generic():
            return inner(value.item())
        case type() if hasattr(value, "model_json_schema"):  # A pydantic model.
            with contextlib.suppress(Exception):  # One with arbitrary types has no schema.
                return inner([value.__name__, value.model_json_schema()])
        case float() if value.is_integer():
            return str(int(value))
        case None | int() | float() | str() | bytes() | Decimal() | date() | timedelta() | range():
            return ascii(value)
        case re.Pattern():
            return inner([value.pattern, value.flags])
        case Model():
            return value.identity
        case list() | tuple():
            return f"[{', '.join(map(inner, value))}]"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(inner, value)))}}}"
        case dict():
            pairs = sorted(f"{inner(key)}: {inner(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case functools.partial():
            return inner([value.func, value.args, value.keywords])
        case FunctionEvaluator():
            return inner(value.function)
        case MethodType():
            return inner([value.__func__, _object_parts(value.__self__)])
        case FunctionType() if _is_users(value):
            return inner(_function_parts(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and _is_frozen(value):
        return inner([getattr(value, field.name) for field in dataclasses.fields(value)])
    if callable(value) and not isinstance(value, type):
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return inner(wrapped)
        if isinstance(value, Evaluator) or _is_users(type(value).__call__):
            return inner([type(value).__name__, _object_parts(value)])
    return str(inspect.getattr_static(value, "__name__", None) or _type_name(value))


def _is_frozen(value: Any) -> bool:
    return bool(value.__dataclass_params__.frozen) and not callable(value)


def _type_name(value: Any) -> str:
    named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    return named.__name__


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


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    # What dataclasses and the like generate differs between Python versions.
    return {
        name: item
        for name, item in members.items()
        if _is_users(item) and (name == "__call__" or not name.startswith("__"))
    }


def _changed_attributes(cls: type) -> set[str]:
    changed = (_changed_names(method.__code__) for method in _methods(cls).values())
    return {name.removeprefix("self.") for names in changed for name in names}


def _object_parts(instance: Any) -> list[Any]:
    """An object's methods and settings, less the state that its methods keep."""
    cls = type(instance)
    changed = _changed_attributes(cls)
    attributes = {**vars(cls), **getattr(instance, "__dict__", {})}
    return [_methods(cls), _settings(attributes, changed)]


def _settings(values: Mapping[str, Any], changed: set[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if name not in changed and not name.startswith("__")
        if not (_CREDENTIAL.search(name) and isinstance(value, str | bytes | None))
    }


def _function_parts(function: FunctionType) -> list[Any]:
    """A function's code and what it reads from outside, less counters and lists that it fills."""
    code = function.__code__
    instructions = [step for part in _nested(code) for step in dis.get_instructions(part)]
    names = {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
    outside = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            outside[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    used = {step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for name, value in list(outside.items()):
        if isinstance(value, ModuleType) and _is_users_module(value):
            outside[name] = {key: item for key, item in vars(value).items() if key in used}
        elif attributes := _attributes(value, used):
            outside[name] = [value, attributes]
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    outside |= {each.name: each.default for each in parameters if each.default is not each.empty}
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    changed = _changed_names(code) | {step.argval for step in instructions if step.opname in stores}
    read = _settings(outside, changed)
    if (node := _definition(code)) is not None:
        body: Any = _normalized([node.args, node.body])
    else:  # Typed at a bare prompt. Bytecode has no comments either, but varies by version.
        body = [[part.co_code, part.co_names, part.co_consts] for part in _nested(code)]
        read = {name: value for name, value in read.items() if not _is_mutable(value)}
    return [body, read]


def _attributes(value: Any, names: set[str]) -> dict[str, Any]:
    """The named settings and methods of a user's class or object, such as `config.limit`."""
    cls = value if isinstance(value, type) else type(value)
    module = sys.modules.get(cls.__module__)
    # A notebook's module has no file, and a script that was run from a path has no module.
    is_users = module is None or module.__name__ == "__main__" or _is_users_module(module)
    if not (is_users or cls is SimpleNamespace):
        return {}
    found = {name: inspect.getattr_static(value, name, None) for name in names}
    unwrapped = {
        name: item.__func__ if isinstance(item, staticmethod | classmethod) else item
        for name, item in found.items()
        if item is not None
    }
    return _settings(unwrapped, _changed_attributes(cls))


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | set | Mapping)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return []
    return [n for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)]


def _definition(code: CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | None:
    """The syntax tree of a function. `inspect.getsource` cannot tell two lambdas on one line."""
    linecache.checkcache(code.co_filename)
    places = {(line, column) for line, _, column, _ in code.co_positions()}
    for node in _definitions("".join(linecache.getlines(code.co_filename))):
        if isinstance(node, ast.Lambda):
            if code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
                parts = (part for part in ast.walk(node.body) if isinstance(part, ast.expr))
                if any((part.lineno, part.col_offset) in places for part in parts):
                    return node
        elif node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return node
    return None


def _changed_names(code: CodeType) -> set[str]:
    """What a function changes in place, such as `seen` in `seen.append(x)` or `self.calls`."""
    definition = _definition(code)
    changed = set()
    for node in ast.walk(definition) if definition else ():
        if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            target = node.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        else:
            continue
        if root := re.match(r"(self\.)?\w+", ast.unparse(target)):
            changed.add(root[0])
    return changed


def _normalized(node: Any) -> str:
    """A syntax tree as text. Empty fields are left out, as each Python version adds some."""
    if isinstance(node, list):
        return f"[{','.join(_normalized(item) for item in node if not _is_inert(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={_normalized(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _NOT_BEHAVIOUR and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_inert(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)  # A docstring.
