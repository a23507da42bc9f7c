"""How the benchmarks measure memory, on Linux."""

import re
from pathlib import Path


def peak_mib(pid: int | str = "self") -> int:
    """The most that a process has had resident."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10
