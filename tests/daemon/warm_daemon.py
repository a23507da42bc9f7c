"""Spark's own daemon, with the imports done before it forks its Python workers.

Spark ends a worker whenever its task fails or is not read to the end, and a new one would import for two seconds.
A job that starts its own session has the usual daemon, and so have the cluster and the server in tests/deployed.
"""

import gc
import sys


def spare_the_survivors(phase, info):
    """A worker collects all garbage after every task. That would go through torch each time, once it is imported."""
    if phase == "stop" and info["generation"] == 2:
        gc.freeze()


if __name__ == "__main__":
    # The installed pyspark has bytecode. Its zip has none, and Spark 3.5 lists each archive again for every task.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar"))]

    import pyspark.daemon
    import pyspark.worker

    import sparkfeat.spark  # noqa: F401

    gc.freeze()
    gc.callbacks.append(spare_the_survivors)
    pyspark.daemon.manager()
