"""Load a checkpoint's tokenizer, converting it first if it has no tokenizer.json."""

import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
from tokenizers import AddedToken, Tokenizer

from tplocal.core.checkpoint.checkpoint import TEXT_FILES, TOKENIZER_FILES
from tplocal.core.checkpoint.files import MAX_TABLE_BYTES, damaged, read_text
from tplocal.core.errors import InputError

_CONVERSION_SECONDS = 180
# transformers imports torch, so it runs in a child.
_CONVERTER = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False, local_files_only=True)
tokenizer.backend_tokenizer.save(sys.argv[2])
"""
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path, config: Mapping[str, Any]) -> Tokenizer | None:
    """`config` is tokenizer_config.json. None if the checkpoint has no tokenizer at all."""
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    path = folder / "tokenizer.json" if (folder / "tokenizer.json").exists() else _converted(folder)
    source = read_text(path, MAX_TABLE_BYTES)
    try:
        tokenizer = Tokenizer.from_str(source)
        # Fine-tunes often list their new tokens in the config alone.
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for _, entry in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
            if entry["content"] not in known:
                flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
                tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
    except Exception as error:  # the library raises the bare class
        raise damaged(path, f"is not a usable tokenizer ({error})") from None
    # Settings left over from training would cut a long prompt short without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _converted(folder: Path) -> Path:
    sources = [
        (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns)
        for name in TEXT_FILES
        if (path := folder / name).exists()
    ]
    key = hashlib.sha256(repr((_CONVERTER, sources)).encode()).hexdigest()[:32]
    target = platformdirs.user_cache_path("tplocal", ensure_exists=True) / f"tokenizer-{key}.json"
    if target.exists():
        return target
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        command = [sys.executable, "-P", "-c", _CONVERTER, str(folder), str(draft)]
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CONVERSION_SECONDS)
            reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            reason = f"it took more than {_CONVERSION_SECONDS} s"
        if not draft.exists():
            message = f"The tokenizer in {folder} cannot be converted: {reason}"
            raise InputError(message, "Add the model's tokenizer.json to that folder.", code="bad-checkpoint")
        draft.replace(target)
    return target
