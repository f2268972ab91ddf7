"""`tplocal rm`: which cached repository is meant, who uses it, and what the user is told before it goes."""

import difflib
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from tplocal.app.instance.client import running_if_any
from tplocal.app.render.console import say
from tplocal.core.checkpoint.hub_cache import all_snapshots, cache_root, cached_repositories, repository_folder
from tplocal.core.checkpoint.hub_names import parse_hub_name
from tplocal.core.checkpoint.hub_removal import bytes_on_disk, delete_repository, freed_bytes, is_being_downloaded
from tplocal.core.checkpoint.usage import is_in_use
from tplocal.core.errors import InputError
from tplocal.core.fs import exists, expanded
from tplocal.core.text.printable import printable
from tplocal.core.units import format_bytes
from tplocal.profiles.store import load_profile, names_a_profile, profile_names

_MODEL_OPTIONS = ("model", "draft")


def remove(typed: str, *, ask: bool) -> None:
    repository = _repository_meant(typed)
    _refuse_if_in_use(repository)
    freed = freed_bytes(repository)
    for note in _notes(repository, freed):
        say(f"Note: {note}")
    if ask:
        _confirm(repository, freed)
        _refuse_if_in_use(repository)  # the question may have stood for long
    delete_repository(repository)
    print(printable(f"Deleted {repository}, which freed {format_bytes(freed)}."))


def _repository_meant(typed: str) -> str:
    cached = cached_repositories()
    if names_a_profile(typed):
        model = shlex.quote(str(load_profile(typed).options["model"]))
        remedy = f"To delete its model: tplocal rm {model}. To delete the profile: tplocal profile remove {typed}"
        raise InputError(f"{typed} is a profile.", remedy)
    if typed and exists(expanded(typed)):
        owner = next((each for each in cached if _lies_in(expanded(typed), each)), None)
        remedy = "Delete it yourself, if you mean to."
        if owner:
            remedy = f"To delete that model with all its revisions: tplocal rm {owner}"
        elif typed in cached:
            remedy = f"For the cached model of that name: tplocal rm hf.co/{typed}"
        raise InputError(f"{typed} is a path, and rm takes only the name of a model in the Hugging Face cache.", remedy)
    name = parse_hub_name(typed, None)
    wanted = name.repository if name else typed
    matches = [each for each in cached if each == wanted] or [
        each for each in cached if wanted.lower() in (each.lower(), each.rpartition("/")[2].lower())
    ]
    if len(matches) > 1:
        raise InputError(f"Several cached models are named {typed}.", f"Give one of: {', '.join(matches)}")
    if not matches:
        close = difflib.get_close_matches(wanted, cached, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "See: tplocal models"
        raise InputError(f"{typed} is not in the cache at {cache_root()}.", remedy, code="unknown-model")
    if name and name.revision not in (None, "main"):
        message = "That address names one revision, and rm deletes them all."
        raise InputError(message, f"To do that: tplocal rm {matches[0]}. For one revision: hf cache rm COMMIT")
    return matches[0]


def _lies_in(path: Path, repository: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(repository_folder(repository)))


def _needs(model: str, repository: str) -> bool:
    """Whether a launch of `model` reads that repository: by any name, or as a folder in it or of links to it."""
    path = expanded(model)
    with suppress(OSError, InputError):
        if path.is_dir():
            links = (path / link.readlink() for link in path.iterdir() if link.is_symlink())
            # A link's own target may be a link into the shared store, so only its folder is resolved.
            return any(_lies_in(each, repository) for each in chain([path], (link.parent for link in links)))
        # Checked first, since `parse_hub_name` refuses a short name that several owners have.
        if model.lower() == repository.rpartition("/")[2].lower():
            return True
        name = parse_hub_name(model, None)
        return name is not None and name.repository == repository
    return False


def _refuse_if_in_use(repository: str) -> None:
    for instance in running_if_any():
        if not instance.model:
            message = f"{instance.name} does not answer, and may be using {repository}."
            raise InputError(message, f"If it was suspended, run: kill -CONT {instance.pid}", code="model-in-use")
        options = {"model": instance.model} | (instance.options or {})
        for role in _MODEL_OPTIONS:
            if role in options and _needs(options[role], repository):
                how = " as its draft model" if role == "draft" else ""
                asleep = ", which is asleep and needs it to wake" if instance.state == "asleep" else ""
                message = f"{repository} is in use by {instance.name}{how}{asleep}."
                # By its name a pool's member is only unloaded, and any request would need the files again.
                whom, handle = ("its pool", instance.pid) if instance.pool else ("that", instance.name)
                raise InputError(message, f"Stop {whom} first: tplocal stop {handle}", code="model-in-use")
    if is_being_downloaded(repository):
        raise InputError(f"{repository} is being downloaded.", "Stop that download first.", code="model-in-use")
    if is_in_use(repository_folder(repository)):
        message = f"{repository} is in use by another tplocal command, or by a program that imports tplocal."
        raise InputError(message, "Stop that first.", code="model-in-use")


def _profiles_naming(repository: str) -> Iterator[str]:
    for name in profile_names():
        with suppress(InputError):
            options = load_profile(name).options
            if any(_needs(str(options[role]), repository) for role in _MODEL_OPTIONS if role in options):
                yield name


def _notes(repository: str, freed: int) -> Iterator[str]:
    folder = repository_folder(repository)
    if profiles := list(_profiles_naming(repository)):
        yield f"It is named in the profile{'s' if len(profiles) > 1 else ''} {', '.join(profiles)}."
    if (count := len(all_snapshots(repository))) > 1:
        yield f"It has {count} cached revisions, which all go."
    if folder.is_symlink():
        yield f"The cache has only a link to it. Its files stay, in {os.path.realpath(folder)}"
    elif kept := bytes_on_disk(folder) - freed:
        yield f"{format_bytes(kept)} of it stays, shared with other models or with files outside the cache."


def _confirm(repository: str, freed: int) -> None:
    if not sys.stdin.isatty():
        message = f"Deleting {repository} would free {format_bytes(freed)}, and there is no terminal to ask on."
        raise InputError(message, "To delete it unasked, add --yes.")
    say(f"Delete {repository} from the Hugging Face cache, and free {format_bytes(freed)}? [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was deleted.")
