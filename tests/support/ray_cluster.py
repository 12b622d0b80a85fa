"""A real Ray cluster on loopback, which reports no usage and probes no cloud's metadata."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.support.openai_server import Fault, OpenAIServer

ROOT = Path(__file__).parents[2]
_NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}


class LocalCluster:
    """Nodes of one CPU each. This process is the driver, on the first."""

    def __init__(self):
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, (
            "Ray was imported before its settings were made."
        )
        head = {**_NODE, "include_dashboard": False}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        self._nodes = []
        self.address = self._cluster.address

    def connect(self):
        import ray

        ray.init(address=self.address, _node_ip_address="127.0.0.1")

    def add_node(self):
        self._nodes.append(self._cluster.add_node(**_NODE))

    def kill_node(self):
        """End the newest node's processes without warning, as a power cut would."""
        node = self._nodes.pop()
        [raylet] = node.all_processes["raylet"]
        workers = psutil.Process(raylet.process.pid).children(recursive=True)
        self._cluster.remove_node(node, allow_graceful=False)
        for worker in workers:  # They would outlive their node by a second or so.
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def stop(self):
        import ray

        ray.shutdown()
        self._cluster.shutdown()


@contextmanager
def local_cluster(nodes):
    # A short path, since Ray puts sockets under it.
    with (
        tempfile.TemporaryDirectory(prefix="ray") as home,
        OpenAIServer(lambda _: Fault(404)) as sink,
    ):
        # Without this file, Ray asks three clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Its own address is then 127.0.0.1.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": sink.url,  # It reports that it has been turned off.
            "AWS_EC2_METADATA_DISABLED": "true",
            "PYTHONPATH": str(ROOT),
        }
        with mock.patch.dict(os.environ, settings):
            cluster = LocalCluster()
            try:
                for _ in range(nodes - 1):
                    cluster.add_node()
                cluster.connect()
                yield cluster
            finally:
                cluster.stop()
