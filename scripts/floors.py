"""Print the lowest version of each dependency that pyproject.toml allows, as pip's constraints."""

import re
import tomllib
from pathlib import Path

settings = Path(__file__).parents[1] / "pyproject.toml"
project = tomllib.loads(settings.read_text("utf-8"))["project"]
extras = project["optional-dependencies"].values()
for requirement in (*project["dependencies"], *(one for extra in extras for one in extra)):
    if floor := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
