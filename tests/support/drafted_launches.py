"""A tiny target for each kind of drafter, and requests with a fixed number of draft tokens."""

from support.assistant import save_tiny_assistant
from support.checkpoints import save_tiny
from support.dflash import save_tiny_dflash
from support.drafters import save_with_mtp


def save_drafted(root, kind, **changes):
    """The target's folder, and the options that give it the drafter."""
    target, draft = root / "target", root / "draft"
    target.mkdir()
    if kind == "mtp":
        return save_with_mtp(target, often_right=True, **changes), {}
    draft.mkdir()
    if kind == "assistant":
        if "vocab_size" in changes:
            changes["vocab_size_per_layer_input"] = changes["vocab_size"]
        save_tiny_assistant(draft, save_tiny(target, "gemma4", **changes))
    else:
        save_tiny_dflash(draft, kind, save_tiny(target, "qwen3_5", **changes))
    return target, {"draft": str(draft)}


def start_drafted(engine_client, prompt, num_draft_tokens, **options):
    """With None, the scheduler chooses."""
    options = {"ignore_eos": True, **options}
    return engine_client.submit(prompt, options, continues=True, fixed_num_draft_tokens=num_draft_tokens)
