"""Describe a model on the hub from its config and the headers of its weight files."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from json import JSONDecodeError
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url

from tplocal.core.checkpoint.checkpoint import CONFIG, Checkpoint, check_checkpoint, describe_checkpoint, read_config
from tplocal.core.checkpoint.download import Job, download
from tplocal.core.checkpoint.drafters import holds_only_mtp, unlisted_mtp_tensors
from tplocal.core.checkpoint.files import TEMPLATE_FILES, TEXT_FILES, size_limit
from tplocal.core.checkpoint.hub_cache import RemoteFile, repository_folder, unverified_folder, write_ref
from tplocal.core.checkpoint.hub_errors import hub_errors, unusable_answer
from tplocal.core.checkpoint.hub_http import Retrier, read_range
from tplocal.core.checkpoint.modules import MODULES_FILES, config_name, listed_modules, weights_name
from tplocal.core.checkpoint.sources.base import StoredTensor, TensorCounter
from tplocal.core.checkpoint.sources.registry import (
    WEIGHT_SUFFIXES,
    find_entry_file,
    list_local_tensors,
    list_tensors,
    unsupported_weights,
    weight_filenames,
)
from tplocal.core.errors import InputError, Problem
from tplocal.core.quant.registry import QUANT_CONFIG_FILES
from tplocal.core.units import format_bytes

T = TypeVar("T")

# How long an outage may last while a model is looked up: with somebody to tell about the wait, and without.
OUTAGE_SECONDS = 30
SILENT_OUTAGE_SECONDS = 1
_METADATA_SECONDS = 20
_PARALLEL_REQUESTS = 16


def open_remote(
    repository: str,
    revision: str | None,
    stop: threading.Event,
    notify: Callable[[Problem], None] | None,
    target: Checkpoint | None = None,
) -> Checkpoint:
    if constants.HF_HUB_OFFLINE:
        wanted = f"{repository} at {revision}" if revision else repository
        raise InputError(
            f"{wanted} is not a folder and is not wholly in the cache, and HF_HUB_OFFLINE is set.",
            "Check the name, or run: unset HF_HUB_OFFLINE",
            code="offline",
        )
    with hub_errors(repository):
        return _RemoteModel(repository, revision or "main", stop, notify).open(target)


class _RemoteModel:
    """One commit of a repository. Every request names the commit, so a branch that moves meanwhile does no harm."""

    def __init__(
        self, repository: str, revision: str, stop: threading.Event, notify: Callable[[Problem], None] | None
    ) -> None:
        self._repository = repository
        self._revision = revision
        self._stop = stop
        self._notify = notify
        self._outage_seconds = OUTAGE_SECONDS if notify else SILENT_OUTAGE_SECONDS
        self._retrier = Retrier(self._outage_seconds, stop, notify)
        self._commit, self._filenames = self._retrier.call(self._list_files)
        self._folder = repository_folder(repository) / "snapshots" / self._commit

    def open(self, target: Checkpoint | None) -> Checkpoint:
        repository = self._repository
        unsupported = unsupported_weights(repository, self._filenames)
        if CONFIG not in self._filenames:
            raise unsupported or InputError(f"{repository} has no {CONFIG}.", code="unsupported-model")

        # Download only what planning needs: the config, the index, the chat template and any modules' configs.
        entry = find_entry_file(self._filenames)
        needed = [
            name
            for name in (CONFIG, entry or "", *QUANT_CONFIG_FILES, *TEMPLATE_FILES, *MODULES_FILES)
            if name in self._filenames and not name.endswith(WEIGHT_SUFFIXES)
        ]
        self._download_now(needed)
        module_configs = {config_name(module) for module in listed_modules(self._folder)}
        self._download_now(sorted(module_configs.intersection(self._filenames) - {CONFIG}))
        config = read_config(self._folder)
        model = describe_checkpoint(config, target)
        if entry is None:
            raise unsupported or InputError(f"{repository} has no weights.", code="unsupported-model")

        text_names = [name for name in TEXT_FILES if name in self._filenames and name not in needed]
        text_files = [] if model.drafter else self._map(self._locate_text_file, text_names)
        weight_names = [
            name
            for name in weight_filenames(self._folder, entry)
            if name in self._filenames or not holds_only_mtp(self._folder, entry, name)
        ]
        weight_files = {file.name: file for file in self._map(self._locate, weight_names)}
        dense_layers = model.embedder.dense_layers if model.embedder else []
        dense_names = [weights_name(dense.path, self._filenames.__contains__) for dense in dense_layers]
        downloads = self._lacking([*text_files, *weight_files.values(), *self._map(self._locate, dense_names)])
        remote = {file.name for file in downloads}
        counter = TensorCounter(repository)

        def listing(name: str) -> dict[str, StoredTensor]:
            file = weight_files[name]
            try:
                return counter.counted(self._list_tensors(file) if name in remote else list_local_tensors(file.path))
            except InputError:
                if holds_only_mtp(self._folder, entry, name):
                    return {}
                raise

        stored = {key: tensor for each in self._map(listing, list(weight_files)) for key, tensor in each.items()}
        mtp_tensors, mtp_files = self._unlisted_mtp(config, stored, set(self._filenames) - set(weight_names))
        stored |= mtp_tensors
        downloads = [*mtp_files, *downloads]  # first, since nothing would miss them after an interrupted download
        write_ref(repository, self._revision, self._commit)
        return check_checkpoint(repository, self._folder, config, model, stored, downloads)

    def _unlisted_mtp(
        self, config: dict[str, Any], stored: dict[str, StoredTensor], other_files: set[str]
    ) -> tuple[dict[str, StoredTensor], list[RemoteFile]]:
        """MTP tensors in files that the index leaves out, and those of the files that have to be downloaded."""
        lacking: list[RemoteFile] = []

        def listing(name: str) -> dict[str, StoredTensor]:
            file = self._locate(name)
            if not self._lacking([file]):
                return list_local_tensors(file.path)
            lacking.append(file)
            return self._list_tensors(file)

        tensors = unlisted_mtp_tensors(config, stored, other_files, lambda name: self._map(listing, [name])[0])
        paths = {tensor.path for tensor in tensors.values()}
        return tensors, list({file.name: file for file in lacking if str(file.path) in paths}.values())

    def _download_now(self, names: list[str]) -> None:
        files = self._lacking(self._map(self._locate_text_file, names))
        download(Job(self._repository, self._folder, files, self._outage_seconds), self._stop, self._notify)

    def _list_files(self) -> tuple[str, list[str]]:
        try:
            revision = None if self._revision == "main" else self._revision
            info = HfApi().model_info(self._repository, revision=revision, timeout=_METADATA_SECONDS)
        except (TypeError, LookupError, JSONDecodeError) as error:  # such as a captive portal's page
            raise unusable_answer(self._repository, error) from None
        return _checked_hash(info.sha), [file.rfilename for file in info.siblings or []]

    def _map(self, request: Callable[[str], T], names: list[str]) -> list[T]:
        """In parallel. Only this thread waits out an outage, after which the unanswered requests are made again."""
        answers: dict[str, T] = {}

        def answer(name: str) -> None:
            answers[name] = request(name)

        def attempt() -> list[T]:
            with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                list(pool.map(answer, [name for name in names if name not in answers]))
            return [answers[name] for name in names]

        return self._retrier.call(attempt)

    def _lacking(self, files: list[RemoteFile]) -> list[RemoteFile]:
        markers = unverified_folder(self._folder)
        return [file for file in files if not file.path.exists() or (markers / file.blob.name).exists()]

    def _url(self, name: str) -> str:
        return hf_hub_url(self._repository, name, revision=self._commit)

    def _locate(self, name: str) -> RemoteFile:
        metadata = get_hf_file_metadata(self._url(name), timeout=_METADATA_SECONDS)
        if metadata.size is None:
            raise InputError(f"The hub did not give the size of {name}.", "Check HF_ENDPOINT.")
        blob = repository_folder(self._repository) / "blobs" / _checked_hash(metadata.etag)
        return RemoteFile(name, metadata.size, self._folder / name, blob)

    def _locate_text_file(self, name: str) -> RemoteFile:
        file = self._locate(name)
        if file.size > size_limit(name):
            message = f"{name} in {self._repository} is larger than the limit of {format_bytes(size_limit(name))}."
            raise InputError(message, "Choose another release of the model.", code="bad-checkpoint")
        return file

    def _list_tensors(self, file: RemoteFile) -> dict[str, StoredTensor]:
        return list_tensors(file.path, file.size, lambda start, count: read_range(self._url(file.name), start, count))


def _checked_hash(value: str | None) -> str:
    """Commit hashes and ETags become file names, so they must not be able to leave the cache."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]{1,128}", value):
        raise InputError(f"The hub answered with {value!r} where a hash belongs.", "Check HF_ENDPOINT.")
    return value
