"""A folder in which the steps of a fit leave tables for one another."""

import contextlib
import json
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.files import read_if_there, remove, write_whole
from sparkfeat.io.folders import new_part
from sparkfeat.io.paths import Location
from sparkfeat.io.replacing import ANNOUNCEMENT


@dataclass(frozen=True)
class Scratch:
    """A table is found only by the name that its task reports, so what a failed task wrote is never read."""

    folder: Location

    @property
    def root(self) -> Location:
        """Where the finished files go."""
        return self.folder.parent

    def write(self, table: pa.Table) -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table.combine_chunks())
        content = sink.getvalue().to_pybytes()
        path = new_part(self.folder, _suffix(content))
        write_whole(path, content)
        return path.name

    def read(self, name: str) -> pa.Table:
        content = read_if_there(self.folder / name)
        if content is None or not name.endswith(_suffix(content)):
            raise SparkfeatError(
                f"{self.folder / name}, which this fit wrote, is missing or damaged. "
                "Give a folder that every machine shares, leave it alone while a fit runs, and fit again."
            )
        return pa.ipc.open_stream(content).read_all()


@contextlib.contextmanager
def scratch_in(root: Location) -> Iterator[Scratch]:
    if root.is_file():
        raise SparkfeatError(f"{root} is a file. Give a folder for the vocabularies.")
    folder = root / f"_pending-{uuid.uuid4().hex[:16]}"
    try:
        write_whole(folder / ANNOUNCEMENT, json.dumps({"document": "vocabularies"}).encode())
    except SparkfeatError as error:
        raise type(error)(f"{error} For vocabularies, give it as storage_dir, or as a stage's storageDir.") from None
    try:
        yield Scratch(folder)
    finally:
        with contextlib.suppress(OSError):  # A task that Spark gave up on may still be writing here.
            remove(folder)


def _suffix(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}.arrows"
