"""A prompt that is tokenized turn by turn gets the tokens that it would get whole."""

import random
import shutil
from unittest.mock import Mock

import pytest
import tokenizers
import transformers

from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.client import shared_prefix
from tplocal.core.client.shared_prefix import SharedPrefixes
from tplocal.core.errors import ContextOverflowError
from tplocal.core.text import token_cache
from tplocal.core.text.chat_request import ChatRequest
from tplocal.core.text.codec import Codec

TEXTS = ["", " ", "a", " b \n\n", "Größe 模型 ", "x += 1\n\t", "<|im_", "the end."]


def conversations():
    draws, messages = random.Random(0), []
    for index in range(41):
        messages = [
            *messages,
            {"role": ("user", "assistant")[index % 2], "content": "".join(draws.choices(TEXTS, k=3))},
        ]
        if index % 2 == 0:
            yield messages


@pytest.mark.parametrize("flags", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}], ids=str)
def test_a_growing_conversation_gets_the_librarys_tokens(smol, tmp_path, flags, monkeypatch):
    monkeypatch.setattr(token_cache, "_MAX_CHARS", 3000)
    backend = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    backend.add_special_tokens([tokenizers.AddedToken("<turn>", special=True, **flags)])
    backend.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(smol / "config.json", tmp_path)
    codec = Codec(resolve(str(tmp_path)), "{% for each in messages %}{{ each.content }}<turn>{% endfor %}")
    for messages in conversations():
        text = codec._render(ChatRequest(messages))
        assert codec.encode_chat(messages) == backend.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def codec(smol):
    return Codec(resolve(str(smol)))


def test_only_new_turns_reach_the_tokenizer(codec, smol, monkeypatch):
    first = [{"role": "user", "content": "Read this. " * 500}]
    second = [*first, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}]
    codec.encode_chat(first)
    encode, seen = codec._tokenizer.encode, []
    monkeypatch.setattr(codec._tokenizer, "encode", lambda text, special: seen.append(text) or encode(text, special))
    expected = transformers.AutoTokenizer.from_pretrained(smol).apply_chat_template(second, add_generation_prompt=True)
    assert codec.encode_chat(second) == expected["input_ids"]
    assert "Next." in "".join(seen)
    assert "Read" not in "".join(seen)


def test_an_overflow_counts_the_cached_turns_too(codec):
    first = [{"role": "user", "content": "1 " * 3000}]
    codec.encode_chat(first)
    with pytest.raises(ContextOverflowError) as refusal:
        codec.encode_chat([*first, {"role": "assistant", "content": "."}, {"role": "user", "content": "2 " * 40_000}])
    assert refusal.value.prompt_tokens > 85_000


def test_the_shared_prefix_ends_where_the_question_begins(codec):
    request = ChatRequest([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}])
    prompt = codec.encode_chat(request)
    length = SharedPrefixes(codec).length(request, prompt)
    assert codec.decode(prompt[:length], special=True) == "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"


def test_the_shared_prefix_is_found_again_once_the_templates_date_has_changed(codec, monkeypatch):
    request = ChatRequest([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}])
    prefixes, encode, lengths = SharedPrefixes(codec), codec.encode_chat, []
    for day in (1, 2):
        monkeypatch.setattr(shared_prefix, "date", Mock(today=Mock(return_value=day)))
        monkeypatch.setattr(codec, "encode_chat", lambda each, day=day: [day, *encode(each)])
        lengths.append(prefixes.length(request, codec.encode_chat(request)))
    assert lengths[1] == lengths[0] > 1
