"""vLLM's flags, so that a command written for it runs here: synonyms of our options, and flags that are ignored."""

from collections.abc import Mapping
from typing import NamedTuple

from tplocal.core.errors import InputError
from tplocal.core.option_spec import flag_of
from tplocal.core.settings import OPTIONS


class IgnoredFlag(NamedTuple):
    metavar: str | None  # None for a flag without a value
    reason: str


_FROM_TEMPLATE = "the format is read from the model's chat template"
IGNORED = {
    "trust_remote_code": IgnoredFlag(
        None,
        "tplocal never runs code from a model's repository. It has its own for the native families, "
        "Baichuan2 and Phi-3 among them, and uses transformers' for the rest",
    ),
    "quantization": IgnoredFlag(
        "NAME", "a checkpoint's format is read from its config. To shrink a 16-bit one, use --quantize"
    ),
    "enable_prefix_caching": IgnoredFlag(None, "prefixes are always reused"),
    "enable_chunked_prefill": IgnoredFlag(None, "long prompts are always read in chunks"),
    "max_num_batched_tokens": IgnoredFlag("N", "the plan sets the size of a step"),
    "swap_space": IgnoredFlag("GIB", "a pre-empted request is recomputed, not swapped"),
    "disable_log_requests": IgnoredFlag(None, "each request gets one line, without any of its text"),
    "enable_auto_tool_choice": IgnoredFlag(None, "tool calls are always read"),
    "tool_call_parser": IgnoredFlag("NAME", _FROM_TEMPLATE),
    "reasoning_parser": IgnoredFlag("NAME", _FROM_TEMPLATE),
}
SYNONYMS = [(option.vllm, option) for option in OPTIONS.values() if option.vllm]


def translate_vllm_flags(given: Mapping[str, object]) -> tuple[dict[str, object], list[str]]:
    """The options under our names, and notes for the user on what was ignored or changed."""
    options = {name: value for name, value in given.items() if name in OPTIONS}
    notes = [f"{flag_of(name)} has no effect: {flag.reason}." for name, flag in IGNORED.items() if name in given]
    for synonym, option in SYNONYMS:
        if synonym.name not in given:
            continue
        typed = str(given[synonym.name]).strip()
        value = synonym.translate(typed)
        if synonym.note and value != typed:
            notes.append(synonym.note.format(given=typed))
        parsed = option.read_flag(value, typed_as=synonym.name)
        if option.name in options and option.read_flag(options[option.name]) != parsed:
            message = f"{flag_of(synonym.name)} is another name for {flag_of(option.name)}, and they differ."
            raise InputError(message, "Give one.")
        options[option.name] = value
    return options, notes
