"""Reading a function's code: its syntax tree, and the names that it reads and changes."""

import ast
import contextlib
import dis
import functools
import linecache
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NOT_BEHAVIOUR = {"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind"}
MUTATORS = {
    *("add", "append", "clear", "discard", "extend", "insert"),
    *("pop", "popitem", "remove", "setdefault", "update"),
}


def outside_values(function: FunctionType) -> dict[str, Any]:
    """The globals and the closure's variables that a function reads."""
    code = function.__code__
    names = {step.argval for step in instructions_of(code) if step.opname == "LOAD_GLOBAL"}
    outside = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            outside[name] = cell.cell_contents
    return outside


def attribute_names(code: CodeType) -> frozenset[str]:
    return frozenset(
        step.argval for step in instructions_of(code) if step.opname in ATTRIBUTE_LOADS
    )


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [step for part in nested_code(code) for step in dis.get_instructions(part)]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=128)
def _definitions(source: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return []
    return [n for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)]


def source_of(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename))


def definition_of(code: CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | None:
    """The syntax tree of a function. `inspect.getsource` cannot tell two lambdas on one line."""
    places = {(line, column) for line, _, column, _ in code.co_positions()}
    for node in _definitions(source_of(code)):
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


def changed_names(code: CodeType) -> set[str]:
    """What a function changes in place, such as `seen` in `seen.append(x)` or `self.calls`."""
    definition = definition_of(code)
    return _changed_in(definition) if definition else set()


@functools.lru_cache(maxsize=64)
def changed_globals(source: str) -> set[str]:
    """What any function of a module changes."""
    nodes = (node for definition in _definitions(source) for node in ast.walk(definition))
    assigned = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return assigned.union(*map(_changed_in, _definitions(source)))


@functools.lru_cache(maxsize=4096)
def _changed_in(definition: ast.AST) -> set[str]:
    changed = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and node.attr in MUTATORS:
            target = node.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        else:
            continue
        if root := re.match(r"(self\.)?\w+", ast.unparse(target)):
            changed.add(root[0])
    return changed


def syntax_text(node: Any) -> str:
    """A syntax tree as text. Empty fields are left out, as each Python version adds some."""
    if isinstance(node, list):
        return f"[{','.join(syntax_text(item) for item in node if not _is_inert(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={syntax_text(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _NOT_BEHAVIOUR and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_inert(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)  # A docstring.
