"""Which tokens the reduced draft head is given."""

import random

from msgspec.structs import replace
from tokenizers import Tokenizer

from support.checkpoints import save_byte_tokenizer
from tplocal.core.scheduler.draft_vocab import PAUSE_ROUNDS, DraftVocab
from tplocal.core.spec.draft_head import DraftHeadSpec
from tplocal.core.text.token_scripts import token_scripts
from tplocal.core.text.tokenizer import load_tokenizer

SPEC = DraftHeadSpec(module="", vocab_size=4000, hidden_size=0, num_rows=400, num_static_rows=100, num_script_rows=200)
# Plain tokens, then two scripts that alternate.
SCRIPTS = bytes(2000) + bytes([1, 2]) * 1000
RUSSIAN, ARABIC = range(2000, 4000, 2), range(2001, 4000, 2)


class Head:
    """Applies the updates, as the ranks do."""

    def __init__(self, scripts=b""):
        self.vocab = DraftVocab(SPEC)
        self.vocab.set_scripts(scripts)
        self.token_ids = list(range(SPEC.num_rows))

    def update(self):
        pairs = self.vocab.take_update()
        assert len({row for row, _ in pairs}) == len(pairs)
        for row, token_id in pairs:
            self.token_ids[row] = token_id
        assert self.token_ids[: SPEC.num_static_rows] == list(range(SPEC.num_static_rows))
        assert len(set(self.token_ids)) == SPEC.num_rows
        return len(pairs)

    def read(self, token_ids):
        """Returns the number of rows that were replaced."""
        self.vocab.note(token_ids)
        return sum(self.update() for _ in range(PAUSE_ROUNDS)) + sum(iter(self.update, 0))

    def holds(self, token_ids):
        return set(token_ids) <= set(self.token_ids)


def test_used_tokens_replace_the_rarest_and_then_the_least_recently_used():
    head = Head()
    assert head.read([5, 399, 1000, 1001, 1000]) == 2
    assert set(range(400)) - set(head.token_ids) == {397, 398}
    head.read([1000])
    head.read(range(2000, 2299))
    assert head.holds([1000, *range(2000, 2299)])
    assert head.read([1000, 7]) == 0


def test_single_new_tokens_are_gathered_but_many_do_not_wait():
    vocab = DraftVocab(replace(SPEC, num_rows=3000, num_script_rows=960))
    sizes = []
    for token_id in range(3000, 3020):
        vocab.note([token_id] * 2 if token_id % 2 else [])
        sizes.append(len(vocab.take_update()))
    assert [size for size in sizes if size] == [1, 8]
    vocab.note(range(3100, 3150))
    assert len(vocab.take_update()) == 51


def test_a_long_prompt_gives_its_latest_tokens():
    head = Head()
    head.read([1000 + index % 2000 for index in range(200_000)] + list(range(3500, 3700)))
    assert head.holds(range(3500, 3700))


def test_a_script_in_use_brings_its_unseen_tokens_and_gives_way_to_the_next():
    head = Head(SCRIPTS)
    assert head.update() == 0
    rng = random.Random(0)

    def read_rare(token_ids, num_texts):
        for _ in range(num_texts):
            head.read(rng.sample(token_ids[500:], 50))

    read_rare(RUSSIAN, 20)
    assert head.holds(RUSSIAN[:180])
    assert not any(token in ARABIC for token in head.token_ids)
    read_rare(ARABIC, 20)
    assert head.holds([*ARABIC[:60], *RUSSIAN[:60]])
    read_rare(range(2000), 400)
    assert head.holds(range(260))


def test_two_scripts_at_once_do_not_take_rows_from_each_other_for_ever():
    head, rng = Head(SCRIPTS), random.Random(0)

    def rows_replaced():
        texts = ([*rng.choices(rng.choice((RUSSIAN, ARABIC))[:50], k=30), 500 + step] for step in range(200))
        return sum(map(head.read, texts))

    rows_replaced()
    assert rows_replaced() <= 200 + 10  # the rare token of each text


def test_tokens_are_sorted_by_script(tmp_path):
    groups = [["the", " 42", "->"], [" мир", "ЖИЗНЬ", "(ж"], ["模型", "的"], [" مرحبا"], ["für", "việt"], ["नम"]]
    save_byte_tokenizer(tmp_path)
    backend = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    spelt = [[backend.pre_tokenizer.pre_tokenize_str(word) for word in group] for group in groups]
    spelt = [["".join(piece for piece, _ in word) for word in group] for group in spelt]
    backend.add_tokens([word for group in spelt for word in group])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path, "llama")
    scripts = token_scripts(tokenizer)
    assert len(scripts) == tokenizer.size
    found = [{scripts[tokenizer.token_id(word)] for word in group} for group in spelt]
    assert found == [{number} for number in range(len(groups))]
