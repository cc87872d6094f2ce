"""The files in folders and archives, read in place and in parallel. Nothing here writes a file."""

import gzip
import os
import queue
import tarfile
import threading
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from chexds.data.cores import core_count
from chexds.data.limits import read_limited
from chexds.data.names import is_stray
from chexds.data.shards import INDEX, MANIFEST
from chexds.errors import ChexdsError, first_line

Read = Callable[[], bytes]
TARS = (".tar", ".tar.gz", ".tgz")
ARCHIVES = (*TARS, ".zip")
CHUNK = 8
"""Files per task. Handing a thread one small image costs as much as decoding it."""


class File(NamedTuple):
    path: str
    """A member's is its archive's path, a slash and its name."""
    read: Read


class Sources:
    """What `--images` names: folders, archives and single files."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.require(roots)
        self.roots = list(dict.fromkeys(root.absolute() for root in roots))
        self.loose: list[str] = []
        self.archives: list[str] = []
        self.closed: dict[str, str] = {}
        """Why, by folder that could not be listed."""
        seen: set[str] = set()
        for path in dict.fromkeys(path for root in self.roots for path in _walk(root, seen, self.closed)):
            (self.archives if path.casefold().endswith(ARCHIVES) else self.loose).append(path)

    @staticmethod
    def require(roots: Sequence[Path]) -> None:
        for root in roots:
            if not root.exists():
                raise ChexdsError(f"{root} does not exist. Give folders, archives or image files.")

    def paths(self) -> list[str]:
        """Of all files, also those in archives. A tar is read through for it."""
        found: list[str] = []

        def note(path: str) -> bool:
            found.append(path)
            return False

        list(self.scan(note, lambda file: None, core_count()))
        return sorted(found)

    def scan[Result](
        self,
        wanted: Callable[[str], bool],
        work: Callable[[File], Result],
        workers: int,
        damaged: Callable[[str, str], None] | None = None,
    ) -> Generator[Result, None, None]:
        """`work` on each file whose path is `wanted`, in no fixed order. Each tar is a stream, and is read once.

        An archive that cannot be read is an error, unless `damaged` takes its path and the reason.
        """

        def members(path: str) -> Generator[File, None, None]:
            try:
                yield from (
                    _tar_files(path, wanted) if path.casefold().endswith(TARS) else _zip_files(path, wanted, opened)
                )
            except Exception as error:  # tarfile, zipfile, gzip and zlib share no error type.
                if not damaged:
                    raise ChexdsError(
                        f"The archive {path} cannot be read ({first_line(error)}). Download it again."
                    ) from error
                damaged(path, first_line(error))

        with ExitStack() as opened:
            streams = [(File(path, partial(_read_file, path)) for path in self.loose if wanted(path))]
            for path in self.archives:
                streams.append(members(path))
                opened.callback(streams[-1].close)
            yield from _Scan(streams, work).run(workers)


class _Scan[Result]:
    """Each thread takes files from a stream that no other is reading, so unpacking is parallel as well as decoding."""

    def __init__(self, streams: Iterable[Iterator[File]], work: Callable[[File], Result]) -> None:
        self._work, self._ended = work, threading.Event()
        self._idle: queue.LifoQueue[Iterator[File]] = queue.LifoQueue()  # Few archives are open at a time.
        for stream in reversed(list(streams)):
            self._idle.put(stream)
        self._left = self._idle.qsize()

    def run(self, workers: int) -> Iterator[Result]:
        with ThreadPoolExecutor(workers) as pool:
            pending = [pool.submit(self._chunk) for _ in range(3 * workers)]
            try:
                while pending:
                    results, exhausted = pending.pop(0).result()
                    self._left -= exhausted
                    if self._left:
                        pending.append(pool.submit(self._chunk))
                    yield from results
            finally:
                self._ended.set()

    def _chunk(self) -> tuple[list[Result], bool]:
        try:
            stream = self._idle.get(timeout=0.02)
        except queue.Empty:
            return [], False
        files = [] if self._ended.is_set() else list(islice(stream, CHUNK))
        if len(files) == CHUNK:
            self._idle.put(stream)
        return [self._work(file) for file in files if not self._ended.is_set()], len(files) < CHUNK


def _walk(root: Path, seen: set[str], closed: dict[str, str]) -> Iterator[str]:
    def note(error: OSError) -> None:
        closed[error.filename] = f"a folder that cannot be listed ({error.strerror})"

    if not root.is_dir():
        yield str(root)
        return
    for folder, folders, files in os.walk(root, onerror=note, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # a link has led back here
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_stray(name))
        if MANIFEST in files and INDEX in files:  # Shards number their images, and a label's number must not match one.
            files = [name for name in files if not name.endswith((".tar", ".npy"))]
            folders[:] = [name for name in folders if name != "audit"]
        yield from (f"{folder}/{name}" for name in sorted(files) if not is_stray(name))


def _read_file(path: str) -> bytes:
    if not (file := Path(path)).is_file():  # Opening a pipe would wait for ever.
        raise ChexdsError("a broken link, or no regular file")
    with file.open("rb") as opened:
        return read_limited(opened, os.fstat(opened.fileno()).st_size)


def _zip_files(path: str, wanted: Callable[[str], bool], opened: ExitStack) -> Generator[File, None, None]:
    def read(member: zipfile.ZipInfo) -> bytes:
        try:
            with archive.open(member) as file:
                return read_limited(file, member.file_size)
        except Exception as error:
            raise ChexdsError(first_line(error)) from error

    archive = opened.enter_context(zipfile.ZipFile(path))
    for member in archive.infolist():
        if not member.is_dir() and not is_stray(member.filename) and wanted(f"{path}/{member.filename}"):
            yield File(f"{path}/{member.filename}", partial(read, member))


def _tar_files(path: str, wanted: Callable[[str], bool]) -> Generator[File, None, None]:
    opener = open if path.casefold().endswith(".tar") else gzip.open
    with opener(path, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would remember them all.
            if member.isfile() and not is_stray(member.name) and wanted(f"{path}/{member.name}"):
                yield File(f"{path}/{member.name}", _held(archive.extractfile(member), member.size))
        # gzip compares its checksum at the end, and tarfile stops at a damaged header as if the archive had ended.
        while rest := stream.read(2**20):
            if rest.count(0) != len(rest):
                raise tarfile.ReadError("a damaged header")


def _held(file: IO[bytes] | None, size: int) -> Read:
    """A member of a stream must be read before the next one."""
    assert file
    try:
        content = read_limited(file, size)
    except ChexdsError as error:
        fault = error

        def fail() -> bytes:
            raise fault

        return fail
    return lambda: content
