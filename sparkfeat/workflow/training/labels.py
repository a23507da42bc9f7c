"""`LabelTask`: learning to predict the labels, as `train` and the train job do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sparkfeat.events.features import EventFeatures
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.paths import Location
from sparkfeat.torch import Loader, probe, save_run
from sparkfeat.torch.unseen import guard_of, set_guard
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.training.evaluation import Loss, Objective, evaluate
from sparkfeat.workflow.training.networks import Start
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.splits import own_chunks
from sparkfeat.workflow.training.stopping import Stopping
from sparkfeat.workflow.training.task import Task
from sparkfeat.workflow.training.unseen import IdMasking, find_guard


@dataclass(kw_only=True)
class LabelTask(Task):
    fitted: FittedFeatures
    events: EventFeatures | None
    options: Training
    ranks: Ranks
    start: Start
    calls_own_loss: bool  # As in `Plan`.
    stopping: Stopping
    given_loss: Loss | None

    def __post_init__(self) -> None:
        self.objective = Objective(self.start.network, self.fitted.layout, self.calls_own_loss, self.given_loss)

    def begin(self, rows: EncodedRows, is_resumed: bool, say: Callable[[str], None]) -> None:
        network, rate = self.start.network, self.options.id_masking
        guard = guard_of(network) if is_resumed else None  # A checkpoint from before version 3 has none.
        if not guard:
            chunks = own_chunks(rows, self.ranks)
            guard = find_guard(network, self.fitted, chunks, self.ranks, bool(rate), self.start.knows_other_rows)
        set_guard(network, guard)
        self.masking = IdMasking(self.fitted.layout, guard, rate, self.ranks.device)
        if self.objective.leaves_out_own:
            say("The run began without the network's own loss, and so goes on. A restart would use that loss")

    def loss(self, network: nn.Module, batch: dict[str, Any]) -> Tensor:
        return self.objective.of(network(self.masking.masked(batch)), batch)

    def scores(self, batches: Loader, split: str) -> dict[str, Any]:
        return evaluate(self.objective, self.stopping, self.fitted, batches, self.ranks, split)

    def merit(self, epoch: Mapping[str, Any]) -> float:
        return self.stopping.merit(epoch)

    def require_scorable(self, validation: Loader | None) -> None:
        self.stopping.require_measurable(validation, self.ranks)

    def save(self, output: Location) -> None:
        save_run(output, self.start.network, self.fitted, events=self.events)

    def loss_probe(self) -> dict[str, Any] | None:
        return probe.record(self.objective, self.fitted.layout) if self.objective.is_own else None

    def loss_difference(self, stored_probe: dict[str, Any] | None) -> str | None:
        if self.given_loss is not None and stored_probe is None:
            return "It was trained with no loss=."
        if self.objective.is_own and stored_probe is None:
            return "The network has gained a loss."
        if stored_probe is not None and not self.objective.is_own:
            return "The network has lost a loss, or loss= is no longer given."
        difference = probe.difference(self.objective, stored_probe)
        return difference and f"{self.objective.name} has changed. {difference}"
