"""A turn ends at the template's own token, which fine-tunes often list in no config."""

import re

import pytest

from support.dialects import ASK, TEMPLATE, scripted_model
from support.histories import normalizer_for
from support.scripted_api import CutOff
from support.templates import source_of

END = "<|spare260|>"
OTHER = "<|spare261|>"


@pytest.fixture(scope="module")
def model(long_tiny):
    with scripted_model(long_tiny, chat_template=TEMPLATE.replace("<|end|>", END)) as model:
        yield model


@pytest.mark.parametrize(
    ("last", "stop", "reason"),
    [(END, None, "stop"), (END, [END], "stop"), (OTHER, [OTHER], "stop"), (OTHER, None, "length")],
)
def test_an_answer_stops_at_a_token_that_no_config_lists(model, last, stop, reason):
    model.says = CutOff(f"Done.{last}")  # it finishes with "stop" only if the scheduler was given that token
    [choice] = model.gpt.chat.completions.create(model="any", messages=[ASK], stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("Done.", reason)


def test_anthropics_dialect_names_the_token_that_was_asked_for(model):
    model.says = CutOff(f"Done.{END}")
    answer = model.claude.messages.create(model="any", messages=[ASK], max_tokens=9, stop_sequences=[END])
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", END)


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("trl__qwen3_8", "<|im_end|>"),
        ("trl__llama3_1", "<|eot_id|>"),
        ("trl__gemma3", "<end_of_turn>"),
        ("trl__gemma4_v10", "<turn|>"),
        ("trl__gptoss", "<|return|>"),  # and not <|end|>, which also closes its reasoning
        ("trl__glm4_7", "<|user|>"),  # it closes no turn
    ],
)
def test_the_token_is_found_in_published_templates(name, token):
    source = source_of(name)
    special = dict.fromkeys(re.findall(r"<[|/]?\w+\|?>", source), True)
    assert normalizer_for(source).end_of_turn(special) == token
