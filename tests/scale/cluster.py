"""A real Ray cluster of two nodes on loopback, in a process of its own: `python cluster.py FOLDER`.

It prints its address. A line on its input kills the second node, and the end of its input ends the cluster.
"""

import os
import sys

# Without the first, Ray looks for this machine's outward address, and listens on every interface.
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}


def main():
    assert os.environ["RAY_AUTH_TOKEN"]  # or Ray would write one into the home folder
    os.environ.update(ENVIRONMENT, RAY_TMPDIR=sys.argv[1])
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
    assert Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20, "include_log_monitor": False}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "prestart_worker_first_driver": False}
    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=False, no_monitor=True, _system_config=quick, **node)
        second = cluster.add_node(**node)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
            print("killed", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
