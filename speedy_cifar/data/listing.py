"""Listing the files of a folder, tar or zip."""

import contextlib
import functools
import os
import re
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from speedy_cifar.data.sets import MAX_IMAGES
from speedy_cifar.messages import BadInput, Refusal, say

Files = dict[PurePath, Callable[[], IO[bytes]]]  # how to open each file of a folder, tar or zip
TABLE_FILE = re.compile(r"(?i)\.(csv|tsv|txt|jsonl)$")
DATA_FILE = re.compile(
    r"(?i)\.(parquet|npy|npz|mat|h5|hdf5|csv|tsv|txt|jsonl)$"
    r"|idx\d.(ubyte|int)(\.gz)?$|^(train|test)_[xy]\.bin$"
)
ARCHIVE_FILE = re.compile(r"(?i)(\.(npz|zip|tgz|tar(\.\w+)?)|_archive)$")
_LITTER = re.compile(r"(?i)(^|/)(\.[^/.]|\.\.[^/]|__macosx|(thumbs\.db|desktop\.ini|icon\r)$)")


def path_below(folder: PurePath, file: PurePath) -> str:
    return "/".join(file.parts[len(folder.parts) :])


def _walk(path: Path) -> Iterator[tuple[str, Any, int]]:
    """Each file's name, opener and size. Links are followed, but not round a loop."""
    pending, visits = [(path, "", {path.resolve()})], Counter[Path]()
    for folder, prefix, above in pending:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            opener = functools.partial(open, entry.path, "rb")
            if entry.is_file():
                yield prefix + entry.name, opener, entry.stat().st_size
            elif not os.path.exists(entry):  # a broken link is named if it is needed
                yield prefix + entry.name, opener, 0
            elif entry.is_dir() and not _LITTER.search(entry.name):  # a pipe would block for ever
                real = Path(entry).resolve()
                visits[real] += real not in above
                if visits[real] > 64:  # links that fork at every level double the work each time
                    raise BadInput(f"links lead to {real} in over 64 ways; remove some of them")
                if real not in above:
                    pending.append((Path(entry), f"{prefix}{entry.name}/", above | {real}))


def _tar_members(tar: Any) -> Iterator[tuple[str, Any, int]]:
    for member in tar:
        is_file = member.isfile() or member.islnk() or member.issym()
        name = member.name if is_file else ""  # the others only count towards the limit
        yield name, functools.partial(tar.extractfile, member), member.size
    tar.fileobj.seek(tar.offset)  # tarfile takes a cut for the end, and skips gzip's checksum
    padding = tar.fileobj.read(2**26)
    if not padding or padding.strip(b"\0") or tar.fileobj.read(1):
        raise ValueError("it is cut short or damaged, or ends in over 64 MiB of zeros")


def _zip_members(archive: zipfile.ZipFile) -> Iterator[tuple[str, Any, int]]:
    for member in (member for member in archive.infolist() if not member.is_dir()):
        name = member.filename
        with contextlib.suppress(UnicodeError):  # many tools write UTF-8 without saying so
            name = name if member.flag_bits & 0x800 else name.encode("cp437").decode()
        yield name.replace("\\", "/"), functools.partial(archive.open, member), member.file_size


def archive_above(path: Path) -> Path | None:
    """For a path such as sets.zip/birds."""
    return next((above for above in path.parents if above.is_file()), None)


def without_pattern(path: Path) -> tuple[Path, str]:
    """photos/*.jpg means the set in photos, with only its pictures that end in .jpg."""
    return (path.parent, path.name[1:].lower()) if path.name.startswith("*") else (path, "")


def list_files(path: Path, stack: contextlib.ExitStack) -> Files:
    """The files of a folder, zip or tar, less desktops' litter. Nothing is unpacked."""
    if not path.exists() and (archive := archive_above(path)):
        inside = {
            f: opener for f, opener in list_files(archive, stack).items() if path in f.parents
        }
        if not inside:
            raise Refusal(f"{archive} has no such folder; check --data")
        return inside
    if path.is_dir():
        entries = _walk(path)
    elif path.stat() and not path.is_file():
        raise Refusal("it is a pipe or a device; save what it gives as a file")
    elif tarfile.is_tarfile(path):
        entries = _tar_members(stack.enter_context(tarfile.open(path)))
    elif zipfile.is_zipfile(path):
        entries = _zip_members(stack.enter_context(zipfile.ZipFile(path)))
    elif DATA_FILE.search(path.name) and not ARCHIVE_FILE.search(path.name):
        return {path: lambda: path.open("rb")}
    else:
        raise Refusal("it is not a whole tar, zip or .npz; unpack it, or give a folder")
    files: Files = {}
    for count, (name, opener, size) in enumerate(entries, 1):
        if count > MAX_IMAGES:
            raise BadInput(f"{path} has too many files; use at most {MAX_IMAGES:,}")
        if count % 100_000 == 0:  # a tar does not tell how many it has
            say(f"Listing {path}: {count:,} files so far, of at most {MAX_IMAGES:,}.")
        if name and not _LITTER.search(name):
            opener.size = size
            files[path / name] = opener
    return files
