"""`engine="ray"`: the same work on a Ray cluster's CPUs. Only this package imports Ray.

Workers read rows, call the user's functions and call models. All that must be one (the budget,
the cache, the metrics' definitions and every write) stays with the driver.
"""

import sys
from typing import Literal

from evalkit.core.errors import ClusterError, InputError

Engine = Literal["local", "ray"]


def uses_ray(engine: Engine) -> bool:
    """Whether the work is for a cluster. evalkit never starts one, nor connects to one."""
    if engine not in ("local", "ray"):
        raise InputError(f"engine= takes 'local' or 'ray', not {engine!r}.")
    ray = sys.modules.get("ray")
    if engine == "ray" and not (ray and ray.is_initialized()):
        raise ClusterError(
            "engine='ray' uses the cluster that this process is connected to, and there is none. "
            "Install evalkit's `ray` extra, and call ray.init() first."
        )
    return engine == "ray"
