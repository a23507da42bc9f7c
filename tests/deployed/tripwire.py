"""A Categorical that kills the executor which runs it, once for each time that the tests arm it."""

import os
from dataclasses import dataclass

import psutil

import sparkfeat as sf


@dataclass(frozen=True)
class Tripwire(sf.Categorical):
    armed: str = ""  # The path of a file.

    kind = "tripwire"

    def observe(self, values):
        self._trip(values)
        return super().observe(values)

    def encode(self, fit, values):
        self._trip(values)
        return super().encode(fit, values)

    def _trip(self, values):
        """The value is in the last file, so other tasks have finished by then."""
        if "last" in values.to_pylist() and os.path.exists(self.armed):
            os.remove(self.armed)
            next(one for one in psutil.Process().parents() if "CoarseGrainedExecutor" in str(one.cmdline())).kill()
            os._exit(1)
