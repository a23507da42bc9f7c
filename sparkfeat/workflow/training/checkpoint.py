"""Everything that a training run needs to resume after it was killed."""

import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.runs import WRITERS
from sparkfeat.io.delta.versions import Snapshot
from sparkfeat.io.documents import Format, read_stored
from sparkfeat.io.paths import Location
from sparkfeat.torch.state import discard_state, read_state, write_state
from sparkfeat.workflow.config import Training

FORMAT = Format("sparkfeat.checkpoint", 2)
MLFLOW_RUN_ID = "mlflow-run-id"  # A file that names the run in which the checkpoint's training is logged.

_DOCUMENT = "checkpoint/checkpoint.json"
_FREE_TO_CHANGE = ("epochs", "patience", "checkpoint_steps", "device", "cache_dir", "cache_mb")
_PLAIN_START: dict[str, Any] = {"warm_start": None, "vectors": [], "network": None}


@dataclass
class Progress:
    """How far a run has come. The field names are stored in checkpoints."""

    epoch: int = 0  # The number of finished epochs.
    step: int = 0  # The number of finished steps in this epoch.
    loss_sum: float = 0.0  # Summed over this epoch's rows so far.
    rows: int = 0  # The number of those rows.
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class DataDigests:
    """Identifies the splits that the stored losses were computed on."""

    of_files: dict[str, str | None]
    checksums: dict[str, list[Any]]  # Of each file of the splits that are read raw.

    def by_name(self, processes: int) -> dict[str, str | None]:
        """A checkpoint's digest of the checksums has them in the order in which its processes read them."""
        digests = dict(self.of_files)
        for name, checksums in self.checksums.items():
            by_rank = [checksums[rank::processes] for rank in range(processes)]
            digests[name] = hashlib.sha256(repr(by_rank).encode()).hexdigest()[:16]
        return digests


class Checkpoint:
    """Writes and reads a run's state, and refuses a state that was written under other settings.

    Args:
        start: What the network started from, by the names in `_PLAIN_START`.
        restart_hint: How this caller's user trains from the start.
    """

    def __init__(
        self,
        output: Location,
        options: Training,
        fingerprint: str,
        start: dict[str, Any],
        world_size: int,
        data: DataDigests,
        restart_hint: str,
    ) -> None:
        self._data = data
        self._world_size = world_size
        self._path = output / _DOCUMENT
        self._settings = {"features": fingerprint[:16], **_PLAIN_START, **start, **_fixed_options(options)}
        self._restart_hint = restart_hint

    def write(self, state: dict[str, Any]) -> None:
        settings = {**self._settings, "processes": self._world_size, **self._data.by_name(self._world_size)}
        write_state(self._path, FORMAT, {"settings": settings, **state})

    def read(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        state = read_state(self._path, FORMAT)
        digests = self._data.by_name(state["settings"]["processes"])
        # An older checkpoint lacks some settings. A missing option had its default, and a missing digest passes.
        assumed = {**_fixed_options(Training()), **_PLAIN_START, **digests}
        stored = assumed | state["settings"]
        for name, value in (self._settings | digests).items():
            if stored[name] != value:
                raise self.refusal(f"It has {name}={stored[name]!r}, but this run has {name}={value!r}.")
        return state

    def discard(self) -> None:
        discard_state(self._path, FORMAT)

    def refusal(self, reason: str) -> SparkfeatError:
        return SparkfeatError(
            f"Cannot resume from {self._path.parent}. {reason} To train from the start, {self._restart_hint}."
        )


def resumed_snapshots(output: Location) -> dict[str, Snapshot]:
    """The version of each split that is a Delta table, as the checkpoint has it. It reads no tensors."""
    path = output / _DOCUMENT
    if not path.exists():
        return {}
    state = FORMAT.parse(read_stored(path, WRITERS), path)["state"]
    return {split: Snapshot(**stored) for split, stored in state.get("snapshots", {}).items()}


def _fixed_options(options: Training) -> dict[str, Any]:
    """The options that must stay the same when a run resumes."""
    return {f"train.{name}": value for name, value in asdict(options).items() if name not in _FREE_TO_CHANGE}
