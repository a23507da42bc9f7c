"""Where a module for some of the features finds them, in the batches and the weights of all the features."""

from dataclasses import dataclass, replace

from sparkfeat.batch.layout import Layout
from sparkfeat.batch.outputs import Numbers

Columns = dict[str, dict[int, list[int]]]


@dataclass(frozen=True)
class Selection:
    # For `x_cat` and `x_num`: by the width of a wider batch that it takes, its own columns there. Each wider batch has
    # the columns of the narrower ones, so two of one width are alike.
    columns: Columns
    number_places: list[int]  # Its columns of the module that embeds the numbers.
    fingerprints: tuple[str, ...]  # Of the features that make the wider batches.
    shared_tables: tuple[str, ...]  # Those that other features use too.

    @classmethod
    def of(cls, own: Layout, whole: Layout, fingerprint: str, earlier: "Selection | None") -> "Selection":
        """`whole` and `fingerprint` are those of the module that is selected from. That may be `earlier` itself."""
        columns = _columns_in(own, whole)
        numbers = {number for number, _ in number_grids(own)}
        places = [place for place, (number, _) in enumerate(number_grids(whole)) if number in numbers]
        names = {ids.name for ids in own.embedded}
        others = {ids.table for ids in whole.embedded if ids.name not in names}
        fingerprints: tuple[str, ...] = (fingerprint,)
        if earlier:
            for key, by_width in earlier.columns.items():
                [picks] = columns[key].values()
                columns[key] |= {width: [wider[pick] for pick in picks] for width, wider in by_width.items()}
            places = [earlier.number_places[place] for place in places]
            others.update(earlier.shared_tables)
            fingerprints += earlier.fingerprints
        shared_tables = sorted(others.intersection(ids.table for ids in own.embedded))
        return cls(columns, places, fingerprints, tuple(shared_tables))

    def grown(self, own: Layout, whole: Layout, fingerprint: str) -> "Selection":
        """For a copy that has tables of its own, and was grown to the features of `whole`."""
        added = _columns_in(own, whole)
        columns = {key: by_width | added[key] for key, by_width in self.columns.items()}
        return replace(self, columns=columns, fingerprints=(fingerprint,), shared_tables=())


def number_grids(layout: Layout) -> list[tuple[tuple[str, str, int], tuple[float, ...]]]:
    """What tells each number apart, and its quantiles, which may be none: those of `x_num`, then the sequences'."""
    outputs = [("", output) for output in layout.outputs]
    outputs += [(name, padder.steps.element) for name, padder in layout.input_sequences.items()]
    numbers = []
    for sequence, output in outputs:
        if isinstance(output, Numbers):
            grids = output.grids or [()] * len(output.names)
            numbers += [((sequence, name, position), grids[position]) for position, name in enumerate(output.names)]
    return numbers


def _columns_in(own: Layout, whole: Layout) -> Columns:
    columns = {}
    for key, names in whole.column_names.items():
        place_of = {name: place for place, name in enumerate(names)}
        columns[key] = {len(names): [place_of[name] for name in own.column_names[key]]}
    return columns
