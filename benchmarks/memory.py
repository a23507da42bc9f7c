"""How the benchmarks measure memory, on Linux."""

import contextlib
import re
import threading
import time
from pathlib import Path

import psutil


def peak_mib(pid: int | str = "self") -> int:
    """The most that a process has had resident."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def private_mib(pid: int | str = "self") -> int:
    """What a process has resident now, less the pages of files, which other processes share."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


class Workers(threading.Thread):
    """Watches the peak of every Python worker below this process."""

    peak = private_peak = 0

    def run(self) -> None:
        while True:
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError, IndexError):
                    if "python" in child.name():
                        self.peak = max(self.peak, peak_mib(child.pid))
                        self.private_peak = max(self.private_peak, private_mib(child.pid))
            time.sleep(0.25)
