"""Serve a small real model on loopback, fetching and converting it the first time.

    python scripts/local_model.py                       # until Ctrl-C
    python scripts/local_model.py -- pytest -m model    # while a command runs

The command finds the server in EVALKIT_MODEL_URL. Downloads are kept in Hugging Face's cache,
and what is made from them in ~/.cache/evalkit.
"""

import argparse
import contextlib
import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

SIZES = ("135M", "360M")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evalkit"
START_SECONDS = 120


def model_name(size: str) -> str:
    """The name that the server answers to."""
    return f"smollm2-{size.lower()}"


def model_file(size: str) -> Path:
    """The model's GGUF file."""
    path = CACHE / f"{model_name(size)}-q8_0.gguf"
    if not path.exists():
        from convert_model import CHECKPOINT_FILES, convert
        from huggingface_hub import snapshot_download

        repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        print(f"Fetching and converting {repository}", flush=True)
        convert(Path(snapshot_download(repository, allow_patterns=CHECKPOINT_FILES)), path)
    return path


def server_program() -> Path:
    """The llama-server on the PATH, or else conda-forge's."""
    if found := shutil.which("llama-server"):
        return Path(found)
    prefix = CACHE / "llama.cpp"
    program = prefix / "bin" / "llama-server"
    if not program.exists():
        if not shutil.which("micromamba"):
            sys.exit("Put llama-server (from llama.cpp) on the PATH, or micromamba to install it.")
        print("Installing llama.cpp from conda-forge", flush=True)
        install = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
        subprocess.run([*install, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    return program


@contextlib.contextmanager
def serve(size: str, port: int = 0, threads: int | None = None) -> Iterator[str]:
    """Run a server, on any free port if `port` is 0, and yield its base URL."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    CACHE.mkdir(parents=True, exist_ok=True)
    command = [str(server_program()), "--model", str(model_file(size))]
    port = _free_port(port)
    command += ["--alias", model_name(size), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--offline", "--ctx-size", "8192", "--parallel", "2", "--cache-ram", "0"]
    command += ["--threads", str(threads)] if threads else []
    log = CACHE / f"{model_name(size)}.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start. Its output is in {log}.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def _free_port(port: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        sys.exit(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.")


def _is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="360M")
    parser.add_argument("--port", type=int, help="by default 8080, or any free one for a command")
    parser.add_argument("--threads", type=int, help="by default llama.cpp chooses")
    parser.add_argument("command", nargs="*", help="run this, then stop the server")
    options = parser.parse_args()
    port = options.port or (0 if options.command else 8080)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the server is stopped too.
    with serve(options.size, port, options.threads) as url:
        if options.command:
            return subprocess.call(options.command, env={**os.environ, "EVALKIT_MODEL_URL": url})
        print(f'Serving ek.Model("{model_name(options.size)}", base_url="{url}")')
        print(f"For the tests: export EVALKIT_MODEL_URL={url}\nCtrl-C stops it.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(3600)
    return 0


if __name__ == "__main__":
    sys.exit(main())
