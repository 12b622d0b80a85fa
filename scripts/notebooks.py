"""Run the notebooks headless, each in an empty temporary folder.

    python scripts/notebooks.py                   # run them all, and fail on any error
    python scripts/notebooks.py --save 01-tour    # run one, and store its outputs

Stored outputs are for readers who have no kernel: charts become pictures, and widgets and progress
bars are left out. Outputs that show a path of this machine are not stored.
"""

import argparse
import base64
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from PIL import Image

from evalkit.display.charts.figure import DEFAULT_WIDTH, images

ROOT = Path(__file__).resolve().parents[1]
CHART = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
MAX_BYTES = 500_000
CELL_SECONDS = 1200  # The search on the local model takes nine minutes on one busy core.


def execute(path: Path, folder: Path) -> NotebookNode:
    """The notebook, with the outputs of running it in `folder` on this checkout's evalkit."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        timeout=CELL_SECONDS,
        record_timing=False,
        resources={"metadata": {"path": folder}},
    )
    settings = {"PYTHONPATH": str(ROOT), "PLOTLY_RENDERER": "plotly_mimetype", "TQDM_DISABLE": "1"}
    client.execute(env=os.environ | settings)
    return notebook


def for_readers(notebook: NotebookNode) -> str:
    """The text of a notebook that shows everything without a kernel."""
    notebook.metadata.pop("widgets", None)
    outputs = []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if WIDGET not in out.get("data", {})]
            outputs += cell.outputs
    replace_charts([output for output in outputs if CHART in output.get("data", {})])
    return str(nbformat.writes(notebook)) + "\n"


def replace_charts(outputs: list[NotebookNode]) -> None:
    """Put a small picture in the place of each interactive chart."""
    if not outputs:
        return
    charts = [output.data[CHART] for output in outputs]
    for chart in charts:
        chart["layout"]["paper_bgcolor"] = "white"
    for output, chart, png in zip(outputs, charts, images(charts, scale=1.5), strict=True):
        small = io.BytesIO()
        picture = Image.open(io.BytesIO(png)).convert("RGB")
        picture.quantize(128, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
        title = chart["layout"].get("title", {}).get("text", "")
        output.data = {
            "image/png": base64.b64encode(small.getvalue()).decode(),
            "text/plain": f"Chart: {title}",
        }
        output.metadata = {"image/png": {"width": DEFAULT_WIDTH}}


def run(path: Path, *, save: bool) -> str | None:
    """Run one notebook, and say what is wrong with it, if anything."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            notebook = execute(path, Path(folder))
        except CellExecutionError as error:
            return str(error)
    if save:
        text = for_readers(notebook)
        places = (ROOT, sys.prefix, tempfile.gettempdir())
        if shown := [place for place in places if f"{place}/" in text]:
            return f"An output shows a path in {shown[0]}, so nothing was stored."
        path.write_text(text, encoding="utf-8")
    size = path.stat().st_size
    return f"It has {size:,} bytes; the limit is {MAX_BYTES:,}." if size > MAX_BYTES else None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="paths, or the start of names in notebooks/")
    parser.add_argument("--save", action="store_true", help="store the outputs")
    arguments = parser.parse_args()

    paths = []
    for name in arguments.names or [""]:
        named = sorted(p for p in ROOT.glob("notebooks/*.ipynb") if p.name.startswith(name))
        found = [Path(name)] if Path(name).is_file() else named
        if not found:
            parser.error(f"no notebook's name starts with {name!r}")
        paths += found

    failed = False
    for path in paths:
        started = time.monotonic()
        problem = run(path, save=arguments.save)
        outcome = f"FAILED\n{problem}" if problem else f"ok in {time.monotonic() - started:.0f} s"
        print(f"{path.name}: {outcome}", flush=True)
        failed |= problem is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
