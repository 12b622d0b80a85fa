"""Type-check the examples of the manual and of the docstrings, as a user's code would be."""

import ast
import doctest
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The names that docstrings' examples take for granted. Any other counts as of unknown type.
GIVEN = """import evalkit as ek
ws: ek.Workspace; results: ek.Dataset; build: ek.Execution; change: ek.Comparison
scenario: ek.Scenario; found: ek.Optimization; prompt: ek.Prompt; judge: ek.Judge
"""
# What is checked is the use of evalkit, and not whether a dict suits pandas' or the SDK's stubs.
CONFIG = """[mypy]
check_untyped_defs = True
allow_redefinition = True
ignore_missing_imports = True
follow_imports = silent
[mypy-pandas.*,openai.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def page_as_code(page: Path) -> str:
    """A page's examples, each on the lines where it stands."""
    text, code = page.read_text("utf-8"), ""
    for found in EXAMPLE.finditer(text):
        code += "\n" * (text.count("\n", 0, found.start(1)) - code.count("\n")) + found[1]
    return code


def docstrings_as_code(module: Path) -> str:
    """A module's examples, as a function for each docstring."""
    code = GIVEN
    for node in ast.walk(ast.parse(module.read_text("utf-8"))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            examples = doctest.DocTestParser().get_examples(ast.get_docstring(node) or "")
            if lines := "".join(example.source for example in examples).splitlines():
                code += f"def {node.name}_{node.lineno}() -> None:\n"
                code += "".join(f"    {line}\n" for line in lines)
    return "" if code == GIVEN else "# mypy: disable-error-code=name-defined\n" + code


def main() -> int:
    files = {page: page_as_code(page) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
    files |= {module: docstrings_as_code(module) for module in ROOT.glob("evalkit/**/*.py")}
    with tempfile.TemporaryDirectory() as folder:
        for path, code in files.items():
            if code:
                name = re.sub(r"\W", "_", str(path.relative_to(ROOT)))
                Path(folder, f"{name}.py").write_text(code, "utf-8")
        (config := Path(folder, "mypy.ini")).write_text(CONFIG)
        options = [f"--config-file={config}", "--cache-dir=.mypy_cache/examples"]
        return subprocess.call([sys.executable, "-m", "mypy", *options, folder], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
