"""A stand-in for a model under a grammar: it says a given text, or random tokens, over a vocabulary of bytes."""

import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tplocal.core.text.grammar import Vocabulary
from tplocal.core.text.grammar_compiler import GrammarCompiler
from tplocal.core.text.parsers.output_parser import detect_tool_format, visible_markers
from tplocal.core.text.tokenizer import load_tokenizer

STOP = 256
# As in real vocabularies, some tokens reach across the end of a tag. A line break is "Ċ" at the byte level.
MERGES = [(">", "Ċ"), ("<", "/"), ('"', ">"), ('"', "}"), ("=", "w")]


@cache
def vocabulary(special):
    """With `special`, each marker is a special token. Otherwise it is spelled out."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|stop|>", *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|stop|>", *(sorted(visible_markers(lambda marker: True)) if special else ())])
    with TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        tokenizer = load_tokenizer(Path(folder), "qwen2")
    return tokenizer, Vocabulary(tokenizer, tokenizer.size, [STOP])


def allowed_tokens(matcher):
    bits = int.from_bytes(matcher.bitmask(), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


class Speaker:
    def __init__(self, template, special):
        self.tokenizer, words = vocabulary(special)
        self.format = detect_tool_format(template)
        self._compiler = GrammarCompiler(words, self.format, template)

    def matcher(self, request, prompt_end=""):
        return (self._compiler.compile if request.constrained else self._compiler.compile_lazy)(request, prompt_end)

    def say(self, matcher, text):
        """Returns the text from the first token that is refused, or None. Forced text may be split in any way."""
        tokens = self.tokenizer.encode(text, False)
        while tokens:
            mask = matcher.bitmask()
            if not mask[tokens[0] // 8] >> tokens[0] % 8 & 1:
                if not STOP < tokens[0] <= STOP + len(MERGES):
                    return self.tokenizer.decode(tokens)
                tokens[:1] = map(self.tokenizer.token_id, MERGES[tokens[0] - STOP - 1])
                continue
            matcher.accept_token(tokens.pop(0))
        return None

    def refused(self, request, text, prompt_end=""):
        """Returns "" if the text is allowed, but may not end there."""
        matcher = self.matcher(request, prompt_end)
        return self.say(matcher, text) or (None if STOP in allowed_tokens(matcher) else "")

    def babble(self, matcher, seed):
        """Random tokens until the grammar ends or lets go."""
        numbers = random.Random(seed)
        tokens = []
        while not matcher.free_text and STOP not in (allowed := allowed_tokens(matcher)):
            tokens.append(numbers.choice(allowed))
            matcher.accept_token(tokens[-1])
            assert len(tokens) < 5000
        return self.tokenizer.decode(tokens)
