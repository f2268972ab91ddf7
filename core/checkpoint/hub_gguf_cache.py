"""The GGUF files in the Hugging Face cache, by their names alone.

A snapshot has only some of a repository's files, and among fewer files a tag may choose another: Q4_K_M is a word of
UD-Q4_K_M too. So the names of them all are recorded beside the snapshot.

One branch's quantisations may lie in several snapshots, as they are fetched at different times. The cache's ref names
only one, so the record has the branch too.
The ref stays at its commit when a quantisation comes from a newer one, since llama.cpp finds its files offline by it.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from tplocal.core.checkpoint.gguf.files import SUFFIX, model_names, split_names
from tplocal.core.checkpoint.gguf.tags import has_all_splits, tagged_file, tags_of
from tplocal.core.checkpoint.hub_cache import all_snapshots, cached_snapshot, unverified_folder, write_ref
from tplocal.core.checkpoint.hub_removal import files_under
from tplocal.core.checkpoint.sources.registry import WEIGHT_SUFFIXES, find_entry_file
from tplocal.core.fs import is_file, read_stored, write_atomically


class _Record(msgspec.Struct):
    gguf_names: list[str]
    has_other_weights: bool  # for which the repository's name stands, without a tag
    revisions: list[str]  # the branches and tags under which the hub gave this commit


class CachedGguf(NamedTuple):
    repository: str
    tag: str
    snapshot: Path
    filename: str  # of the first split, in the snapshot

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.tag}"

    @property
    def path(self) -> Path:
        return self.snapshot / self.filename

    @property
    def paths(self) -> list[Path]:
        return [self.snapshot / name for name in split_names(self.filename)]


def _record_path(snapshot: Path) -> Path:
    return snapshot.parent.parent / ".tplocal-gguf-1" / f"{snapshot.name}.json"


def _read_record(snapshot: Path) -> _Record | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(read_stored(_record_path(snapshot)), type=_Record)
    return None


def record_lookup(repository: str, revision: str, snapshot: Path, filenames: list[str]) -> None:
    """A ref is never moved off a snapshot with weights: llama.cpp and transformers look in no other when offline."""
    earlier = _read_record(snapshot)
    names = [name for name in filenames if name.lower().endswith(SUFFIX)]
    revisions = sorted({revision, *(earlier.revisions if earlier else ())})
    record = _Record(names, bool(find_entry_file(filenames)), revisions)
    if record != earlier:
        write_atomically(_record_path(snapshot), msgspec.json.encode(record))
    snapshot.mkdir(parents=True, exist_ok=True)  # other tools take a ref without one for damage
    named = cached_snapshot(repository, revision)
    if not (named and _names_under(named, (SUFFIX, *WEIGHT_SUFFIXES))):
        write_ref(repository, revision, snapshot.name)


def gguf_names_under(folder: Path) -> list[str]:
    return _names_under(folder, (SUFFIX,))


def _names_under(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Relative to it, and without broken links."""
    paths = files_under(folder)
    return [str(path.relative_to(folder)) for path in paths if path.suffix.lower() in suffixes and is_file(path)]


def _snapshots(repository: str, revision: str | None) -> list[Path]:
    others = (each for each in all_snapshots(repository) if not revision or _was_looked_up(each, revision))
    return list(dict.fromkeys(filter(None, [cached_snapshot(repository, revision), *others])))


def _was_looked_up(snapshot: Path, revision: str) -> bool:
    record = _read_record(snapshot)
    return bool(record and revision in record.revisions)


def _known_names(snapshot: Path, present: list[str]) -> list[str]:
    record = _read_record(snapshot)
    return [*present, *(record.gguf_names if record else ())]


def cached_ggufs(repository: str, revision: str | None = None) -> list[CachedGguf]:
    """Each model once: from the named branch or else the newest snapshot, and with all its splits if possible."""
    whole: dict[str, CachedGguf] = {}
    partial: dict[str, CachedGguf] = {}
    for snapshot in _snapshots(repository, revision):
        present = gguf_names_under(snapshot)
        tags = tags_of(_known_names(snapshot, present)) if present else {}
        for name in model_names(present):
            found = whole if has_all_splits(name, present) else partial
            found.setdefault(tags[name], CachedGguf(repository, tags[name], snapshot, name))
    return list((partial | whole).values())


def find_cached(repository: str, revision: str | None, tag: str | None) -> list[CachedGguf]:
    """What `tag` chooses, or else the only model, in each snapshot that has any split of it. The best comes first."""
    found = []
    for snapshot in _snapshots(repository, revision):
        if not (present := gguf_names_under(snapshot)):
            continue
        known = _known_names(snapshot, present)
        tags = tags_of(known)
        name = tagged_file(tag, known) if tag else next(iter(tags)) if len(tags) == 1 else None
        if name and not set(present).isdisjoint(split_names(name)):
            found.append(CachedGguf(repository, tags.get(name, name), snapshot, name))
    return found


def is_meant(cached: CachedGguf, tag: str | None) -> bool:
    """Whether the name that `find_cached` found it by would choose it among all the repository's files too."""
    if record := _read_record(cached.snapshot):
        return bool(tag) or not record.has_other_weights
    return (tag or "").lower() in (cached.tag.lower(), *map(str.lower, split_names(cached.filename)))


def needs_no_hub(cached: CachedGguf, revision: str | None, tag: str | None) -> bool:
    """Whether it is certainly what was asked for, and has been hashed."""
    is_named = cached.snapshot == cached_snapshot(cached.repository, revision)
    is_current = is_named or _was_looked_up(cached.snapshot, revision or "main")
    markers = {marker.name for marker in unverified_folder(cached.snapshot).glob("*")}
    # Only a link tells which blob, and so which marker, is a file's.
    is_hashed = not markers or all(path.is_symlink() and path.readlink().name not in markers for path in cached.paths)
    return is_meant(cached, tag) and is_current and is_hashed
