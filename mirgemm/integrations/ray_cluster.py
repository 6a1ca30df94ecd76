"""The Ray cluster for replicas: the user's, or one of our own for the length of a `with` block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mirgemm.extras import require

# A cluster of our own listens on the loopback address alone, and reports to nobody. Its processes inherit these.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def cluster(replicas: int = 1) -> Iterator[bool]:
    """Connects to RAY_ADDRESS if that is set. Yields whether the cluster is our own, and so cannot grow."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    with patch.dict(os.environ, PRIVATE if address == "local" else {}):
        ray = require("ray", extra="ray")
        if ray.is_initialized():
            yield False
            return
        try:
            if address == "local":
                _start(ray, replicas)
            else:
                ray.init(address)
            yield address == "local"
        finally:
            ray.shutdown()


def _start(ray: Any, replicas: int) -> None:
    cpus = max(len(os.sched_getaffinity(0)), replicas + 1)  # one is for reading
    with (
        # This process read the setting when it imported Ray, which may have been before `cluster` was called.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no usage reports, this server would ask the clouds' metadata services where it is.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level="WARNING")
