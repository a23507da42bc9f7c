"""Where a loader stands in its epochs, and the stored form of that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sparkfeat.errors import SparkfeatError, whole_number
from sparkfeat.io.documents import Format
from sparkfeat.loader.epochs import Epochs, Leg

FORMAT = Format("sparkfeat.loader-state", 3)
NEW_EPOCH_HINT = ", or start an epoch with set_epoch"  # For those who run a loader themselves.

Identity = Callable[[int], Mapping[str, Any]]  # All that decides the batches, for a version of the state.


@dataclass(frozen=True)
class Position:
    """A place between two steps. It is the same on every rank."""

    epoch: int = 0
    step: int = 0  # The steps that `world_size` ranks have taken since the last of the `legs`.
    world_size: int = 1
    legs: tuple[Leg, ...] = ()  # The earlier parts of this epoch, on other numbers of ranks.
    is_last: bool = False  # Whether the epoch's last batch has been given.

    def on(self, world_size: int) -> "Position":
        """The same place, for so many ranks."""
        legs = (*self.legs, Leg(self.world_size, self.step)) if self.step else self.legs
        if legs and legs[-1].world_size == world_size:
            return replace(self, step=legs[-1].steps, world_size=world_size, legs=legs[:-1])
        return replace(self, step=0, world_size=world_size, legs=legs)


@dataclass
class Progress:
    """Passes count up from epoch 0, until an epoch is set."""

    upcoming: Position = field(default_factory=Position)  # Where the next pass starts.
    reached: Position | None = field(default_factory=Position)  # None after a pass in other processes.
    set_to: int | None = None
    data_version: int | None = None  # That of a Delta table, once a state has been loaded.

    def start_pass(self, world_size: int) -> Position:
        start = self.upcoming
        if start.is_last and self.set_to != start.epoch:
            start = Position(start.epoch + 1)
        self.reached = start = start.on(world_size)
        self.upcoming = Position(start.epoch + 1 if self.set_to is None else start.epoch)
        return start

    def set_epoch(self, epoch: int) -> None:
        self.set_to = whole_number("epoch", epoch, 0)
        if self.set_to != self.upcoming.epoch:  # Else a restored step stands.
            self.upcoming = Position(self.set_to)
        self.reached = self.upcoming

    def restore(self, position: Position) -> None:
        self.upcoming = self.reached = position


def dump_state(position: Position, identity: Identity) -> dict[str, Any]:
    """After an epoch's last step, the state is that of the next epoch."""
    shown = Position(position.epoch + 1) if position.is_last else position
    return {
        "format": FORMAT.name,
        "version": FORMAT.version,
        "epoch": shown.epoch,
        "step": shown.step,
        "world_size": position.world_size,
        "legs": [[leg.world_size, leg.steps] for leg in shown.legs],
        "after_last_step": position.is_last,
        **identity(FORMAT.version),
    }


def parse_state(state: Any, identity: Identity, epochs: Epochs) -> Position:
    """Refuses the state of a loader with another `identity`, and a position that `epochs` do not have."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT.name:
        raise SparkfeatError(f"The state must come from a Loader's state_dict, but is {state!r:.80}.")
    FORMAT.require_known(state.get("version"), "The loader's state")
    for name, value in identity(state["version"]).items():
        if state.get(name) != value:
            raise SparkfeatError(
                f"The state was saved with {name}={state.get(name)!r}, but this loader has {name}={value!r}, "
                f"so it would repeat or skip rows. Use the same {name}{NEW_EPOCH_HINT}."
            )
    epoch = whole_number("The state's epoch", state.get("epoch"), 0)
    if state.get("after_last_step") and epoch and state.get("step") == 0:
        return Position(epoch - 1, is_last=True)
    legs: list[Leg] = []
    for ranks, steps in [*state.get("legs", ()), (state.get("world_size"), state.get("step"))]:
        world_size = whole_number("The state's world_size", ranks, 1)
        most_steps = epochs.shard(legs, 0, world_size).steps
        legs.append(Leg(world_size, whole_number("The state's step", steps, 0, most_steps)))
    *earlier, current = legs
    return Position(epoch, current.steps, current.world_size, tuple(earlier))
