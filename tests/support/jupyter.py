"""A real JupyterLab on the loopback address, and a notebook open in it."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.browser import PATIENCE_MS, watch

ROOT = Path(__file__).parents[2]
_SETTINGS = {
    "ServerApp": {"ip": "127.0.0.1", "port": 0, "open_browser": False, "allow_root": True},
    "LabApp": {
        "expose_app_in_browser": True,
        "news_url": None,
        "extension_manager": "readonly",
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    },
}
_USER_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_NOTEBOOK = "window.jupyterapp?.shell.currentWidget"


@contextmanager
def jupyterlab(folder):
    """Serve a folder that holds one empty notebook, and give that notebook's address."""
    pytest.importorskip("jupyterlab")
    nbformat = pytest.importorskip("nbformat")
    home = folder / ".jupyter"
    _write(home / "jupyter_server_config.json", _SETTINGS)
    for name, settings in _USER_SETTINGS.items():
        _write(home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings", settings)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel)
    nbformat.write(notebook, folder / "explore.ipynb")

    token = secrets.token_hex(16)
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(folders, str(home))
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT)}
    with (home / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab"]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield f"http://127.0.0.1:{_port(server, home)}/lab/tree/explore.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def _write(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


def _port(server, home):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    record = home / f"jpserver-{server.pid}.json"
    while server.poll() is None and time.monotonic() < deadline:
        if record.exists() and (text := record.read_text()).endswith("}"):
            return json.loads(text)["port"]
        time.sleep(0.05)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'server.log').read_text()}")


class Notebook:
    """The open notebook, whose one cell is written and run again for each thing to show."""

    def __init__(self, context, address):
        self._context, self._address = context, address
        self._open()

    def _open(self):
        self.page = page = self._context.new_page()
        page.seen = watch(page)
        page.set_default_timeout(PATIENCE_MS)
        page.goto(self._address)
        self.wait_for_kernel()
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def wait_for_kernel(self):
        self.page.wait_for_function(f"{_NOTEBOOK}?.sessionContext?.kernelDisplayStatus === 'idle'")

    def run(self, code):
        """Put code in the cell, run it, and give its output area."""
        self.page.evaluate(
            f"""async (code) => {{
                {_NOTEBOOK}.model.cells.get(0).sharedModel.setSource(code);
                await jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            code,
        )
        output = self.page.locator(".jp-OutputArea").first
        failure = output.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        assert not failure.all_inner_texts()
        return output

    def value(self, expression):
        """What an expression comes to in the kernel, by way of JSON."""
        found = self.page.evaluate(
            f"""async (expression) => {{
                const request = {{ code: "", silent: true, user_expressions: {{ expression }} }};
                const reply = await {_NOTEBOOK}.sessionContext.session.kernel
                    .requestExecute(request).done;
                return reply.content.user_expressions.expression;
            }}""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert found["status"] == "ok", found["evalue"]
        return json.loads(bytes.fromhex(found["data"]["text/plain"].strip("'")))

    def reopen_without_kernel(self):
        """Save the notebook, end its kernel, load the page again, and give the output area."""
        self.page.evaluate(
            f"""async () => {{
                await {_NOTEBOOK}.context.save();
                await {_NOTEBOOK}.sessionContext.shutdown();
            }}"""
        )
        self.page.close()  # On a reload, JupyterLab may ask whether to leave.
        self._open()
        return self.page.locator(".jp-OutputArea").first

    def set_theme(self, name):
        """Switch to "Light" or "Dark"."""
        theme = f"JupyterLab {name}"
        self.page.evaluate(
            "(theme) => jupyterapp.commands.execute('apputils:change-theme', { theme })", theme
        )
        self.page.wait_for_selector(f"body[data-jp-theme-name='{theme}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
