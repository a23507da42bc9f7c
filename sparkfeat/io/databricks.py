"""Whether this process runs on Databricks, and the environment variables that matter there."""

import os

RUNTIME_VARIABLE = "DATABRICKS_RUNTIME_VERSION"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def on_databricks() -> bool:
    return RUNTIME_VARIABLE in os.environ
