"""Filesystems over a local folder that behave as pyarrow's do on HDFS, GCS and Azure, and that fail on request.

The habits are those of pyarrow's hdfs.cc, gcsfs.cc and azurefs.cc, and of libhdfs.
"""

import errno
import io
import posixpath
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

FILE, FOLDER, MISSING = fs.FileType.File, fs.FileType.Directory, fs.FileType.NotFound


class Upload(io.BytesIO):
    """Stores what it has when it is closed, even after a write that failed."""

    def __init__(self, store, path):
        super().__init__()
        self.store, self.path = store, path

    def write(self, data):
        data = bytes(data)
        super().write(data[:1])
        self.store.check("write")
        return 1 + super().write(data[1:])

    def close(self):
        if not self.closed:
            content = self.getvalue()
            super().close()
            self.store.check("close")
            self.store.put(self.path, content)


class Objects(fs.FileSystemHandler):
    """Each object is one file, named after its whole key. A key that ends in a slash marks a folder."""

    def __init__(self, folder):
        self.folder = folder
        self.failing = set()  # Names of operations.

    def check(self, operation):
        if operation in self.failing:
            raise OSError(errno.ETIMEDOUT, f"{operation} timed out")

    def file(self, key):
        return self.folder / quote(key, safe="")

    def put(self, key, content):
        self.file(key).write_bytes(content)

    def under(self, folder):
        keys = sorted(unquote(file.name) for file in self.folder.iterdir())
        return [key for key in keys if key.startswith(folder.rstrip("/") + "/")]

    def describe(self, path):
        if path != "/" and self.file(path).exists():
            return fs.FileInfo(path, FILE, size=self.file(path).stat().st_size)
        return fs.FileInfo(path, FOLDER if path == "/" or self.under(path) else MISSING)

    def require_file(self, path):
        if not self.describe(path).is_file:
            raise FileNotFoundError(errno.ENOENT, path)

    def get_file_info(self, paths):
        self.check("info")
        return list(map(self.describe, paths))

    def get_file_info_selector(self, selector):
        self.check("list")
        base = selector.base_dir
        if self.describe(base).type == MISSING and not selector.allow_not_found:
            raise FileNotFoundError(errno.ENOENT, base)
        paths = set()
        for key in self.under(base):
            path = key.rstrip("/")
            while len(path) > len(base):
                paths.add(path)
                path = posixpath.dirname(path)
        return [self.describe(path) for path in paths if selector.recursive or posixpath.dirname(path) == base]

    def create_dir(self, path, recursive):
        while posixpath.dirname(path) not in ("", path):
            self.put(f"{path}/", b"")
            path = posixpath.dirname(path)

    def delete_dir(self, path):
        self.check("delete")
        if not self.under(path):
            raise FileNotFoundError(errno.ENOENT, path)
        for key in self.under(path):
            self.file(key).unlink()

    def delete_file(self, path):
        self.check("delete")
        self.require_file(path)
        self.file(path).unlink()

    def move(self, source, target):
        self.check("move")
        self.file(source).replace(self.file(target))

    def copy_file(self, source, target):
        self.check("copy")
        self.put(target, self.file(source).read_bytes())

    def open_input_file(self, path):
        self.check("open")
        self.require_file(path)
        return pa.BufferReader(self.file(path).read_bytes())

    def open_output_stream(self, path, metadata):
        return pa.PythonFile(Upload(self, path), mode="w")

    def get_type_name(self):
        return "imitation"

    def normalize_path(self, path):
        return path

    def unused(self, *_):
        raise NotImplementedError

    open_input_stream = open_input_file
    open_append_stream = delete_dir_contents = delete_root_dir_contents = unused


class Gcs(Objects):
    def get_file_info_selector(self, selector):
        """A folder with no marker is never listed."""
        found = super().get_file_info_selector(selector)
        return [info for info in found if info.is_file or self.file(f"{info.path}/").exists()]

    def delete_dir(self, path):
        if not self.under(path):
            raise OSError(f"No such directory: {path}")
        has_marker = self.file(f"{path}/").exists()
        super().delete_dir(path)
        if not has_marker:
            raise OSError(f"No such object: {path}/")

    def move(self, source, target):
        if not self.describe(source).is_file:
            raise OSError(f"Cannot move source {source}")
        super().move(source, target)


class Azure(Objects):
    """With a hierarchical namespace."""

    def open_output_stream(self, path, metadata):
        self.create_dir(posixpath.dirname(path), True)
        self.put(path, b"")
        return super().open_output_stream(path, metadata)

    def move(self, source, target):
        if self.describe(posixpath.dirname(target)).type != FOLDER:
            raise FileNotFoundError(errno.ENOENT, f"The parent of {target} is missing")
        super().move(source, target)


class FlatAzure(Azure):
    def move(self, source, target):
        self.check("move")
        raise NotImplementedError("Move needs a hierarchical namespace")


class Hdfs(Azure):
    def get_file_info(self, paths):
        """Any failure looks like a missing path."""
        return [fs.FileInfo(path, MISSING) if "info" in self.failing else self.describe(path) for path in paths]

    def get_file_info_selector(self, selector):
        try:
            if self.describe(posixpath.dirname(selector.base_dir)).is_file:
                raise PermissionError(errno.EACCES, "An ancestor is not a directory")
            return super().get_file_info_selector(selector)
        except OSError:
            if selector.allow_not_found and self.get_file_info([selector.base_dir])[0].type == MISSING:
                return []
            raise

    def delete_file(self, path):
        if not self.describe(path).is_file:
            raise OSError(errno.EIO, "HDFS delete failed")
        super().delete_file(path)

    def move(self, source, target):
        self.check(f"move {posixpath.basename(source)}")
        kinds = [self.describe(path).type for path in (source, target, posixpath.dirname(target))]
        if kinds != [FILE, MISSING, FOLDER]:
            raise OSError(errno.EIO, "HDFS Rename failed")
        super().move(source, target)
