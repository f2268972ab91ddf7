"""`chat`: a plain-text conversation, or one answer for a script."""

import sys
from typing import Annotated

import typer

from tplocal.app.cli.options import GivenOptions, ModelArgument, settings_from, with_options
from tplocal.core.errors import InputError


@with_options
def chat(
    model: ModelArgument,
    options: GivenOptions,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="Answer this and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Chat in plain text. With -p or piped input, prints the answer alone."""
    from tplocal.app.cli.launching import join_torchrun_hosts
    from tplocal.app.cli.plain_chat import PlainChat, piped_text, require_tokenizer
    from tplocal.app.render.console import console_session
    from tplocal.core.protocol.sampling_params import parse_sampling

    settings = settings_from(options, model)
    sampling = settings.sampling_defaults | {"max_tokens": max_tokens, "seed": seed}
    parse_sampling(sampling, {})  # refuse a bad value before the model loads
    if settings.interface and prompt is None and sys.stdin.isatty():
        message = "torchrun takes Ctrl+C for itself, so on several hosts a chat answers one prompt."
        raise InputError(message, "Add -p TEXT, or use tplocal serve and then tplocal attach on the first host.")
    join_torchrun_hosts(settings)
    with console_session(settings, vet=require_tokenizer) as session:
        question = None
        if prompt is not None or not sys.stdin.isatty():
            question = "\n\n".join(filter(None, [prompt, piped_text(wait=prompt is None)]))
            if not question.strip():
                raise InputError("The prompt is empty.", "Give it with -p TEXT, or pipe it in.")
        session.wait_until_ready()
        conversation = PlainChat(session, sampling, system)
        if question is None:
            conversation.converse()
        else:
            conversation.answer(question)
