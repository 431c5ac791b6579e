"""File backends for a directory of images and for its LMDB copy. Both return the same names and bytes."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from pathlib import Path

import lmdb
from tqdm import tqdm

from ..photo_io.listing import has_image_suffix, is_system_file, list_files
from ..utils.errors import AdanecError
from ..utils.files import PARTIAL_SUFFIX, hash_file, hash_value

FORMAT_KEY = b"/adanec_format"
FORMAT_VERSION = b"1"
# (Path, inode) -> handle. lmdb cannot open a path twice in a process, and its handles are not picklable.
# Without locks, a read-only handle is safe to inherit across a fork.
OPEN_ENVIRONMENTS: dict[tuple[Path, int], lmdb.Environment] = {}


class DirectoryBackend:
    """Reads the image files under `root`. A `file` argument is a POSIX path relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_files(self) -> list[str]:
        return sorted(path.as_posix() for path in list_files(self.root) if has_image_suffix(path))

    def get_source(self, file: str) -> Path | bytes:
        """Returns the path or the bytes of `file`, for the readers in `photo_io`."""
        return self.root / file

    def hash_file(self, file: str) -> str:
        """Returns the SHA-256 of the contents of `file`."""
        file_stat = (self.root / file).stat()
        return hash_file_cached(
            self.root / file, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
        )

    def hash_files(self, files: Iterable[str]) -> str:
        """Returns one hash of the names and contents of `files`."""
        names = sorted(set(files))
        with ThreadPoolExecutor(4) as pool:
            return hash_value([*zip(names, pool.map(self.hash_file, names))])


@lru_cache(1 << 16)
def hash_file_cached(path: Path, *file_stat: int) -> str:
    """Hashes the file at `path`. `file_stat` only extends the cache key, so that a change invalidates it."""
    return hash_file(path)


class LmdbBackend(DirectoryBackend):
    """Reads an LMDB that `pack_lmdb` wrote: file name -> encoded image."""

    @property
    def environment(self) -> lmdb.Environment:
        key = self.root.resolve(), (self.root / "data.mdb").stat().st_ino
        if key not in OPEN_ENVIRONMENTS:
            try:
                for stale_key in [open_key for open_key in OPEN_ENVIRONMENTS if open_key[0] == key[0]]:
                    OPEN_ENVIRONMENTS.pop(stale_key).close()
                OPEN_ENVIRONMENTS[key] = lmdb.open(str(key[0]), readonly=True, lock=False, readahead=False)
            except lmdb.Error as error:
                raise AdanecError(f"{self.root} is damaged: {error}.") from None
        return OPEN_ENVIRONMENTS[key]

    def list_files(self) -> list[str]:
        environment = self.environment
        page_count = environment.info()["last_pgno"] + 1
        if (self.root / "data.mdb").stat().st_size < page_count * environment.stat()["psize"]:
            raise AdanecError(f"{self.root} is truncated; copy or pack it again.")
        with environment.begin() as transaction:
            if transaction.get(FORMAT_KEY) != FORMAT_VERSION:
                raise AdanecError(f"{self.root} was not written by this version's `adanec data pack`.")
            keys = [os.fsdecode(key) for key in transaction.cursor().iternext(values=False)]
        # Output paths are built from these keys, so skip absolute paths and `..`, as in a directory.
        return sorted(
            key for key in keys if not (Path(key).anchor or any(map(is_system_file, Path(key).parts)))
        )

    def get_source(self, file: str) -> bytes:
        with self.environment.begin() as transaction:
            return bytes(transaction.get(os.fsencode(file)) or b"")

    def hash_file(self, file: str) -> str:
        return hashlib.sha256(self.get_source(file)).hexdigest()

    def find_differences(self, directory: DirectoryBackend) -> list[str]:
        """Returns the files that only one backend has or, if there are none, those whose contents differ."""
        packed_files = set(self.list_files())
        directory_files = set(directory.list_files())
        if not directory_files:
            # An empty directory may be the mount point of an unmounted disk.
            return []
        if packed_files != directory_files:
            return sorted(packed_files ^ directory_files)
        return sorted(file for file in packed_files if self.hash_file(file) != directory.hash_file(file))


def open_backend(root: Path) -> DirectoryBackend:
    """Returns the LMDB backend if `root` contains data.mdb, and the directory backend otherwise."""
    return LmdbBackend(root) if (root / "data.mdb").is_file() else DirectoryBackend(root)


def pack_lmdb(backend: DirectoryBackend, target: Path) -> int:
    """Atomically writes the images of `backend` to a new LMDB at `target`. Returns the file count."""
    if isinstance(backend, LmdbBackend):
        raise AdanecError(f"{backend.root} is packed already.")
    files = backend.list_files()
    map_size = sum((backend.root / file).stat().st_size + 16384 for file in files) + (1 << 24)
    partial_path = target.with_name(f".{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        partial_path.mkdir(parents=True)
        with lmdb.open(str(partial_path), map_size=map_size, lock=False) as environment:
            entries = (
                (os.fsencode(file), (backend.root / file).read_bytes())
                for file in tqdm(files, target.name, disable=None)
            )
            while chunk := list(islice(entries, 32)):
                with environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(chunk)
            with environment.begin(write=True) as transaction:
                transaction.put(FORMAT_KEY, FORMAT_VERSION)
        partial_path.rename(target)
    except (OSError, lmdb.Error) as error:
        raise AdanecError(f"Cannot write {target}: {error}.") from None
    finally:
        shutil.rmtree(partial_path, ignore_errors=True)
    return len(files)
