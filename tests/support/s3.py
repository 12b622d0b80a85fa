"""A real S3 server, SeaweedFS, on loopback and with its telemetry off."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

from pyarrow import fs

KEYS = {"access_key": "tester", "secret_key": "not-a-secret"}
_PARTS = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    """It can be stopped and started again with its data, on the same ports."""

    def __init__(self, folder):
        self._folder = folder
        self._ports = free_ports(2 * len(_PARTS))
        self.url = f"http://127.0.0.1:{self._ports[_PARTS.index('s3') * 2]}"
        self.options = KEYS | {"endpoint_override": self.url, "region": "us-east-1"}
        credentials = {"accessKey": KEYS["access_key"], "secretKey": KEYS["secret_key"]}
        user = {"name": "tester", "credentials": [credentials], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        command = [shutil.which("weed"), "server", "-s3", f"-dir={self._folder}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", f"-s3.config={self._folder}/s3.json"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=40"]
        for part, http, grpc in zip(_PARTS, self._ports[::2], self._ports[1::2], strict=True):
            command += [f"-{part}.port={http}", f"-{part}.port.grpc={grpc}"]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)
        client = fs.S3FileSystem(**self.options, allow_bucket_creation=True)
        deadline = time.monotonic() + 120
        while True:
            try:
                client.create_dir("team")
                with client.open_output_stream("team/ready") as file:
                    file.write(b"yes")
                return
            except OSError:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.stop()
                    raise
                time.sleep(0.5)

    def stop(self):
        self._process.kill()
        self._process.wait()
