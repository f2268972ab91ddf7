"""Reading the Hugging Face cache's documented layout, which tplocal shares with every other tool."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tplocal.core.checkpoint.sources.registry import WEIGHT_SUFFIXES, local_entry_file, local_weight_files
from tplocal.core.fs import expanded, write_atomically

_COMMIT_PREFIX = re.compile(r"[0-9a-f]{7,40}")


@dataclass(frozen=True)
class RemoteFile:
    """A file on the hub, and its places in the cache."""

    name: str  # its path in the repository
    size: int
    path: Path  # its name in the cache's snapshot folder
    blob: Path  # where its bytes go; named after their hash, which is the file's ETag

    @property
    def missing_bytes(self) -> int:
        # A cache without symbolic links has the bytes in the snapshot, and no blob.
        return 0 if self.path.exists() or self.blob.exists() else self.size


def cache_root() -> Path:
    from huggingface_hub import constants

    return expanded(constants.HF_HUB_CACHE).absolute()


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def unverified_folder(snapshot: Path) -> Path:
    """Holds an empty marker, named like its blob, for each file that we began to download and have not hashed.

    huggingface_hub publishes a file without checking it, and we may be interrupted before we have.
    """
    return snapshot.parent.parent / ".tplocal-unverified-1" / snapshot.name


def cached_snapshot(repository: str, revision: str | None = None) -> Path | None:
    """The snapshot folder of a branch, a tag or a commit, which may be abbreviated. It may be incomplete."""
    folder = repository_folder(repository)
    with suppress(OSError, ValueError):
        reference = folder / "refs" / (revision or "main")
        if reference.is_file():
            snapshot = folder / "snapshots" / reference.read_text("utf-8").strip()
            return snapshot if snapshot.parent.name == "snapshots" and snapshot.is_dir() else None
        if revision and _COMMIT_PREFIX.fullmatch(revision):
            [snapshot] = (folder / "snapshots").glob(f"{revision}*")
            return snapshot
    return None


def all_snapshots(repository: str) -> list[Path]:
    """The most recently downloaded first."""
    with suppress(OSError):
        snapshots = [path for path in (repository_folder(repository) / "snapshots").iterdir() if path.is_dir()]
        return sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True)
    return []


def write_ref(repository: str, revision: str, commit: str) -> None:
    """Files are downloaded by commit, for which the library records no branch or tag."""
    known = cached_snapshot(repository, revision)
    if not (known and known.name == commit):
        write_atomically(repository_folder(repository) / "refs" / revision, commit)


def cached_repositories() -> list[str]:
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in cache_root().glob("models--*"))


def snapshot_with_weights(repository: str) -> Path | None:
    """That of the main branch, or else the newest."""
    for snapshot in (cached_snapshot(repository), *all_snapshots(repository)):
        with suppress(OSError):
            if snapshot and any(path.suffix in WEIGHT_SUFFIXES for path in snapshot.iterdir()):
                return snapshot
    return None


def has_all_weights(snapshot: Path) -> bool:
    # Without an index, nothing tells whether a shard is missing.
    return bool(local_entry_file(snapshot)) and all(path.exists() for path in local_weight_files(snapshot))


def cached_models() -> dict[str, Path]:
    """The snapshot folder of each cached repository that has weights, by hub id."""
    return {name: snapshot for name in cached_repositories() if (snapshot := snapshot_with_weights(name))}
