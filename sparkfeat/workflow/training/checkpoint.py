"""All that a training run needs to go on after a kill."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.runs import model_digest
from sparkfeat.io.documents import Format
from sparkfeat.torch.state import discard_state, read_state, write_state
from sparkfeat.workflow.config import Config, Training

FORMAT = Format("sparkfeat.checkpoint", 1)

_FREE_TO_CHANGE = ("epochs", "patience", "checkpoint_steps", "device")


@dataclass
class Progress:
    epoch: int = 0  # How many are done.
    step: int = 0  # How many are done in this epoch.
    loss_sum: float = 0.0  # Over this epoch's rows so far.
    rows: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Checkpoint:
    def __init__(self, config: Config, fingerprint: str, world_size: int, data: dict[str, str | None]) -> None:
        """`data` has digests of the splits that the stored losses come from."""
        self._data = data
        self._path = config.output / "checkpoint" / "checkpoint.json"
        self._settings = _settings(config.train) | {"features": fingerprint[:16], "processes": world_size} | data
        self._settings["warm_start"] = config.warm_start and model_digest(config.warm_start)[:16]

    def write(self, state: dict[str, Any]) -> None:
        write_state(self._path, FORMAT, {"settings": self._settings, **state})

    def read(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        state = read_state(self._path, FORMAT)
        # An option that is newer than the checkpoint had its default. Data that it has no digest of cannot be checked.
        stored = _settings(Training()) | {"warm_start": None} | self._data | state["settings"]
        for name, value in self._settings.items():
            if stored[name] != value:
                raise self.refusal(f"It has {name}={stored[name]!r}, but this run has {name}={value!r}.")
        return state

    def discard(self) -> None:
        discard_state(self._path, FORMAT)

    def refusal(self, reason: str) -> SparkfeatError:
        return SparkfeatError(
            f"Cannot resume from {self._path.parent}. {reason} To train from the start, add --restart."
        )


def _settings(options: Training) -> dict[str, Any]:
    return {f"train.{name}": value for name, value in asdict(options).items() if name not in _FREE_TO_CHANGE}
