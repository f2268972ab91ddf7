"""Models that are only a config, to run with random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# The values of those keys, the vocabulary, and whether the head is tied to the embedding.
_SHAPES = {
    "Llama-3.1-8B": ((32, 4096, 14_336, 32, 8), 128_256, False),
    "SmolLM2-135M": ((30, 576, 1536, 9, 3), 49_152, True),
    "probe": ((2, 1024, 1024, 64, 16), 1024, True),  # small, with a head for each of 64 ranks
}


@contextmanager
def shape_folder(name: str) -> Iterator[Path]:
    values, vocabulary, tied = _SHAPES[name]
    config = {"model_type": "llama", "max_position_embeddings": 131_072, "vocab_size": vocabulary}
    with tempfile.TemporaryDirectory(prefix="tplocal-") as scratch:
        folder = Path(scratch) / f"{name}-shape"
        folder.mkdir()
        sizes = dict(zip(_KEYS, values, strict=True))
        (folder / "config.json").write_text(json.dumps(config | sizes | {"tie_word_embeddings": tied}))
        yield folder
