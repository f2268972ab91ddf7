"""What a folder takes on the disk, and deleting a repository from the Hugging Face cache.

huggingface_hub deletes, since only it may sweep the store of blobs that repositories share. Its scan is not used: that
skips a repository with one broken link, leaves partial downloads out of the size, and finds what to delete by commit,
which a copy of the repository under another name has too.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from logging import ERROR
from pathlib import Path

from tplocal.core.checkpoint.hub_cache import cache_root, repository_folder
from tplocal.core.checkpoint.usage import is_locked
from tplocal.core.errors import MachineError

_Inode = tuple[int, int]


def files_under(folder: Path) -> Iterator[Path]:
    """Links to files are among them. Links to folders are not followed, but for `folder` itself."""
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def _inodes(paths: Iterator[Path], *, follow_links: bool) -> dict[_Inode, list[os.stat_result]]:
    """The regular files, with an entry for each path that leads to one."""
    found: dict[_Inode, list[os.stat_result]] = {}
    for path in paths:
        with suppress(OSError):
            facts = path.stat(follow_symlinks=follow_links)
            if stat.S_ISREG(facts.st_mode):
                found.setdefault((facts.st_dev, facts.st_ino), []).append(facts)
    return found


def bytes_on_disk(folder: Path) -> int:
    """Through links, and with each file counted once."""
    return sum(names[0].st_size for names in _inodes(files_under(folder), follow_links=True).values())


def freed_bytes(repository: str) -> int:
    """Without what stays: files outside the cache, those with another hard link, and blobs of other repositories."""
    folder = repository_folder(repository)
    own = {} if folder.is_symlink() else _inodes(files_under(folder), follow_links=False)
    freed = sum(names[0].st_size for names in own.values() if len(names) >= names[0].st_nlink)
    shared = _shared_blobs(folder)
    for other in cache_root().glob("*--*") if shared else ():
        if other != folder:
            shared -= _shared_blobs(other)
    return freed + sum(names[0].st_size for names in _inodes(iter(shared), follow_links=False).values())


def _shared_blobs(folder: Path) -> set[Path]:
    """Those in the cache-wide store to which a repository's own blobs are links."""
    store = os.path.realpath(cache_root() / "blobs")
    targets = (Path(os.path.realpath(blob)) for blob in folder.glob("blobs/*"))
    return {target for target in targets if target.is_relative_to(store)}


def is_being_downloaded(repository: str) -> bool:
    """By any program that uses huggingface_hub, which locks each file that it fetches."""
    return any(map(is_locked, (cache_root() / ".locks" / repository_folder(repository).name).glob("*.lock")))


def delete_repository(repository: str) -> None:
    """Every revision, and any partial download. A link is removed, and never followed."""
    from huggingface_hub import DeleteCacheStrategy
    from huggingface_hub.utils import logging

    folder = repository_folder(repository)
    nothing: frozenset[Path] = frozenset()
    deletion = DeleteCacheStrategy(
        expected_freed_size=0,
        repos=frozenset([folder]),
        blobs=nothing,
        refs=nothing,
        snapshots=nothing,
        cache_dir=cache_root(),
    )
    # The library logs a lack of permission with a traceback, and carries on.
    cause = "Permission denied"
    verbosity = logging.get_verbosity()
    logging.set_verbosity(ERROR)
    try:
        deletion.execute()
    except OSError as error:
        cause = error.strerror or str(error)
    finally:
        logging.set_verbosity(verbosity)
    if os.path.lexists(folder):
        remedy = "Check its owner and its file system, and run this again. Some of its files may be gone."
        raise MachineError(f"{folder} cannot be deleted: {cause}.", remedy, code="cache-unwritable")
