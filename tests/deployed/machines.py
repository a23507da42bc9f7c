"""Stand-ins for separate machines: each has its own home and temporary folders, and its own network if it may.

The networks are namespaces that hold nothing but a link to the first machine's bridge. They have no name, and end with
the processes in them, so the host's network is never changed or reached.
"""

import contextlib
import os
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

from tests.deployed.processes import run, started, wait_until

_NETWORK = "192.0.2"  # Set aside for examples, so it is nobody's.
INTERFACE = "eth0"


@dataclass(frozen=True)
class Machine:
    folder: Path
    address: str = "127.0.0.1"
    holder: int | None = None  # The process that holds its network namespace.

    @property
    def prefix(self):
        """What puts a command on this machine's network."""
        return ["nsenter", "--target", self.holder, "--net"] if self.holder else []

    def start(self, name, command, **more):
        home, temporary = self.folder / "home", self.folder / "tmp"
        own = {"HOME": home, "TMPDIR": temporary, "SPARK_LOCAL_DIRS": temporary, "XDG_CACHE_HOME": None}
        own |= {"JAVA_TOOL_OPTIONS": f"-Djava.io.tmpdir={temporary} -Duser.home={home} -XX:TieredStopAtLevel=1"}
        own |= {"SPARK_LOCAL_IP": self.address, "SPARK_LOCAL_HOSTNAME": self.address, "PYTHONPATH": None}
        own |= {"GLOO_SOCKET_IFNAME": INTERFACE if self.holder else "lo"}
        return started([*self.prefix, *command], self.log(name), **own | more)

    def log(self, name):
        return self.folder / "home" / f"{name}.log"


@contextlib.contextmanager
def machines(folder, names):
    for name in names:
        (folder / name / "home").mkdir(parents=True)
        (folder / name / "tmp").mkdir()
    if refusal := _refusal():
        warnings.warn(f"The machines have separate folders only, and share the network: {refusal}", stacklevel=1)
        yield [Machine(folder / name) for name in names]
        return
    with contextlib.ExitStack() as stack:
        made = [_with_own_network(stack, folder / name, number) for number, name in enumerate(names, 1)]
        hub, *others = made
        _ip(hub, f"link add {INTERFACE} type bridge")
        for number, other in enumerate(others):
            _ip(hub, f"link add port{number} type veth peer name {INTERFACE} netns {other.holder}")
            _ip(hub, f"link set port{number} master {INTERFACE} up")
        for machine in made:
            _ip(machine, f"address add {machine.address}/24 dev {INTERFACE}")
            _ip(machine, f"link set {INTERFACE} up")
            _ip(machine, "link set lo up")
        yield made


def _refusal():
    """Why this process may not make such networks, or None if it may."""
    for program in ("unshare", "nsenter", "ip"):
        if shutil.which(program) is None:
            return f"there is no {program}"
    links = "ip link add bridge0 type bridge && ip link add first type veth peer name second"
    trial = subprocess.run(["unshare", "--net", "sh", "-c", links], capture_output=True, text=True, check=False)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def _with_own_network(stack, folder, number):
    log = folder / "network.log"
    holder = stack.enter_context(started(["unshare", "--net", "sleep", 3600], log))
    ours = os.readlink("/proc/self/ns/net")
    wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours, holder, log)
    return Machine(folder, f"{_NETWORK}.{number}", holder.pid)


def _ip(machine, arguments):
    assert machine.holder
    run(*machine.prefix, "ip", *arguments.split())
