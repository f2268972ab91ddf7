"""The share of a text's next tokens that the reduced draft head can draft, from a cold start and once it is warm.

    python tests/benchmarks/draft_coverage.py FOLDER TEXT_FILE ... [NAME=VALUE ...]

FOLDER has a tokenizer.json. Each text needs about 30,000 tokens. NAME=VALUE pairs change `DraftHeadSpec`'s sizes.
A fresh head reads a prompt, and then the text goes on as an answer of two tokens a round. A token is covered if the
head held it before its round. The figures are means over several places in the text.
"""

import statistics
import sys
from pathlib import Path

from tplocal.core.scheduler.draft_vocab import DraftVocab
from tplocal.core.spec.draft_head import DraftHeadSpec
from tplocal.core.text.token_scripts import token_scripts
from tplocal.core.text.tokenizer import load_tokenizer

PROMPT_TOKENS = 50
ROUND_TOKENS = 2
PLACES = 5
# The answer's tokens that each figure is taken over.
SPANS = {"cold": slice(0, 500), "warm": slice(2000, 4000), "long": slice(20_000, 24_000)}
ANSWER_TOKENS = SPANS["long"].stop


class Head:
    def __init__(self, spec, scripts):
        self._vocab = DraftVocab(spec)
        if scripts:
            self._vocab.set_scripts(scripts)
        self._token_ids = list(range(spec.num_rows))
        self._held = set(self._token_ids)

    def answer(self, tokens):
        """Whether each token after the prompt is covered."""
        self._vocab.note(tokens[:PROMPT_TOKENS])
        covered = []
        for start in range(PROMPT_TOKENS, len(tokens), ROUND_TOKENS):
            update = self._vocab.take_update()
            self._held.difference_update(self._token_ids[row] for row, _ in update)
            for row, token_id in update:
                self._token_ids[row] = token_id
                self._held.add(token_id)
            sampled = tokens[start : start + ROUND_TOKENS]
            covered += [token in self._held for token in sampled]
            self._vocab.note(sampled)
        return covered


def coverage(spec, scripts, tokens):
    length = PROMPT_TOKENS + ANSWER_TOKENS
    starts = [place * (len(tokens) - length) // (PLACES - 1) for place in range(PLACES)]
    runs = [Head(spec, scripts).answer(tokens[start : start + length]) for start in starts]
    return [statistics.fmean(hit for run in runs for hit in run[span]) for span in SPANS.values()]


def main(folder, *arguments):
    sizes = {name: int(value) for name, _, value in (each.partition("=") for each in arguments) if value}
    tokenizer = load_tokenizer(Path(folder), "")
    scripts = token_scripts(tokenizer)
    spec = DraftHeadSpec(module="", vocab_size=tokenizer.size, hidden_size=0, **sizes)
    columns = ["lowest ids", *(f"LRU {name}" for name in SPANS), *SPANS]
    print(f"{'':16}", *(f"{name:>10}" for name in columns))
    for path in (Path(each) for each in arguments if "=" not in each):
        tokens = tokenizer.encode(path.read_text(), add_special_tokens=False)
        if len(tokens) < PROMPT_TOKENS + ANSWER_TOKENS:
            sys.exit(f"{path} has only {len(tokens):,} tokens.")
        lowest = statistics.fmean(token < spec.num_rows for token in tokens)
        shares = [lowest, *coverage(spec, b"", tokens), *coverage(spec, scripts, tokens)]
        print(f"{path.stem:16}", *(f"{share:10.1%}" for share in shares), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
