"""Writes the commits of a Delta table as its protocol describes them, for what the deltalake package cannot write."""

import base64
import json
import os
import string
import struct
import uuid
from urllib.parse import quote

import pyarrow.parquet as pq

from tests.helpers import write_parquet

_RFC_1924 = string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#"


def field(name, type_, physical=None, id_=None):
    mapping = {"delta.columnMapping.physicalName": physical, "delta.columnMapping.id": id_} if physical else {}
    return {"name": name, "type": type_, "nullable": True, "metadata": mapping}


def struct_of(*fields):
    return {"type": "struct", "fields": list(fields)}


class Log:
    def __init__(self, folder):
        self.folder = folder
        self.id = str(uuid.uuid4())
        self.version = -1
        (folder / "_delta_log").mkdir(parents=True)

    def commit(self, *actions, at=None):
        self.version += 1
        path = self.folder / "_delta_log" / f"{self.version:020}.json"
        path.write_text("\n".join(map(json.dumps, actions)))
        if at is not None:
            os.utime(path, (at, at))

    def protocol(self, *features, for_writers=()):
        versions = {"minReaderVersion": 3, "minWriterVersion": 7}
        return {"protocol": {**versions, "readerFeatures": features, "writerFeatures": [*features, *for_writers]}}

    def metadata(self, fields, partitions=(), **settings):
        return {
            "metaData": {
                "id": self.id,
                "format": {"provider": "parquet", "options": {}},
                "schemaString": json.dumps(struct_of(*fields)),
                "partitionColumns": partitions,
                "configuration": {f"delta.{name.replace('_', '.')}": value for name, value in settings.items()},
            }
        }

    def add(self, name, data=None, partitions=None, deleted=(), **options):
        """Without `data`, the file is there already."""
        path = self.folder / name
        if data is not None:
            write_parquet(path, data, **options)
        action = {"path": quote(name), "size": path.stat().st_size, "modificationTime": self.version + 1}
        action |= {"partitionValues": partitions or {}, "dataChange": True}
        if deleted:
            action["deletionVector"] = _inline_vector(sorted(deleted))
            action["stats"] = json.dumps({"numRecords": pq.read_metadata(path).num_rows})
        return {"add": action}

    def remove(self, name):
        return {"remove": {"path": quote(name), "dataChange": True}}


def _inline_vector(rows):
    """A Roaring bitmap of one array container, so for at most 4,096 rows below 65,536."""
    content = struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)
    text = base64.b85encode(content, pad=True).decode().translate(str.maketrans(_RFC_1924, _Z85))
    return {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(content), "cardinality": len(rows)}
