"""`Task`: what the training loop needs to know of the thing that a network learns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.paths import Location
from sparkfeat.torch import Loader
from sparkfeat.workflow.training.networks import Start


class Task(ABC):
    """What a step minimises, how a split is scored, and what is saved. `LabelTask` and `RetrievalTask` are the two."""

    start: Start

    @abstractmethod
    def begin(self, rows: EncodedRows, is_resumed: bool, say: Callable[[str], None]) -> None:
        """Looks at the training rows before the first step. If the run resumes, the network has its stored guards."""

    @abstractmethod
    def loss(self, network: nn.Module, batch: dict[str, Any]) -> Tensor:
        """The mean loss of a training batch. On several ranks, `network` is the wrapper that sums the gradients."""

    @abstractmethod
    def scores(self, batches: Loader, split: str) -> dict[str, Any]:
        """The figures of a held-out split, with `rows` and `loss` among them. Every rank gets the same."""

    @abstractmethod
    def merit(self, epoch: Mapping[str, Any]) -> Any:
        """Of an epoch's entry in the history, which has validation scores. The first of the highest is kept."""

    @abstractmethod
    def save(self, output: Location) -> None:
        """Writes the model. Only the leader calls it."""

    def require_scorable(self, validation: Loader | None) -> None:  # noqa: B027
        """Before the first step, refuses validation rows that can give no `merit`."""

    def loss_probe(self) -> dict[str, Any] | None:
        """For a checkpoint, if the loss is the user's code."""
        return None

    def loss_difference(self, stored_probe: dict[str, Any] | None) -> str | None:
        """Says in a sentence how the loss differs from that of a checkpoint, or returns None if it does not."""
        return None
