"""What MTP gains with trained weights: a small hybrid learns Python, and continues files that it has not seen.

    python tests/benchmarks/trained_mtp.py train FOLDER [--seconds 120]
    python tests/benchmarks/trained_mtp.py measure FOLDER [NAME=VALUE ...]

NAME=VALUE pairs are launch options. The oracle is transformers' MTP layer in float32, on the tokens that tplocal
generated. With dtype=float32 the two round alike; otherwise a GPU's drafter is quantised.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch.nn import functional

import tplocal
from support.drafters import MtpOracle
from support.trainable_hybrid import CHUNK_TOKENS, NUM_DRAFTS
from support.training import HELD_OUT, train
from tplocal.core.protocol.sampling_params import SamplingParams
from tplocal.core.worker.kernels import reference
from tplocal.core.worker.sampler import kernel_params

TEMPERATURES = (0, 0.7, 1.0)
# A token is a repeat if it ends a run of so many that occurred before.
REPEAT_TOKENS = 8


def generate(model, prompts, temperature, num_tokens, num_drafts=None):
    """One at a time. A prompt's seed is its index."""
    options = {"temperature": temperature, "max_tokens": num_tokens, "ignore_eos": True}
    submit = model._session.engine_client.submit
    return [
        submit(prompt, options | {"seed": seed}, continues=True, fixed_num_draft_tokens=num_drafts).wait()
        for seed, prompt in enumerate(prompts)
    ]


def tokens_a_step(answers, num_accepted=None):
    """An answer's first token comes from its prefill."""
    if num_accepted is None:
        num_accepted = sum(answer.accepted_draft_tokens for answer in answers)
    num_tokens = sum(len(answer.tokens) - 1 for answer in answers)
    return num_tokens / (num_tokens - num_accepted)


def tokens_a_second(answers):
    """As the tokens reach this process. Prefills are left out, since a prompt's later runs find it cached."""
    return statistics.harmonic_mean([answer.tokens_per_second for answer in answers])


def repeated_share(prompt, generated):
    tokens = prompt + generated
    runs = [tuple(tokens[end - REPEAT_TOKENS : end]) for end in range(REPEAT_TOKENS, len(tokens) + 1)]
    return 1 - len(set(runs) - set(runs[: -len(generated)])) / len(generated)


def accepted_by_oracle(oracle, prompt, generated, temperature, seed):
    """Rounds over tokens that are known. A draft counts only after right ones, so the known tokens stand for those."""
    tokens, sampling = prompt + generated, SamplingParams(temperature=temperature)
    hidden_states = oracle.hidden_states(tokens)
    newest, num_accepted = len(prompt), 0
    while newest < len(tokens) - 2:
        # The round's own token follows its drafts, so the last token is never one.
        for logits in oracle.draft_logits(hidden_states[:newest], tokens[:-2][: newest + NUM_DRAFTS]):
            row = logits.cpu()[None]
            params = torch.tensor([kernel_params(sampling, seed, newest + 2, len(logits))], dtype=torch.float32)
            if reference.sample(row, params, row) != tokens[newest + 1]:
                break
            newest += 1
            num_accepted += 1
        newest += 1
    return num_accepted


@torch.no_grad()
def held_out_loss(oracle, prompts):
    logits = torch.stack([oracle.target.lm_head(oracle.hidden_states(prompt[:-1])) for prompt in prompts]).cpu()
    return functional.cross_entropy(logits.mT, torch.tensor(prompts)[:, 1:])


def print_acceptance(folder, prompts, drafted):
    oracle = MtpOracle(folder, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"\nLoss on the unseen prompts, by transformers: {held_out_loss(oracle, prompts):.2f}\n")
    print(f"| Temperature | Tokens a round of {NUM_DRAFTS} drafts | By the oracle | Repeated tokens |")
    for temperature, answers in drafted.items():
        pairs = [(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]
        expected = sum(accepted_by_oracle(oracle, *pair, temperature, seed) for seed, pair in enumerate(pairs))
        repeated = statistics.mean(repeated_share(*pair) for pair in pairs)
        print(
            f"| {temperature} | {tokens_a_step(answers):.3f} | {tokens_a_step(answers, expected):.3f} | "
            f"{repeated:.0%} |",
            flush=True,
        )
    print(f"\nThe first sampled answer begins: {drafted[TEMPERATURES[1]][0].text[:300]!r}")


def measure(folder, options, num_prompts, prompt_tokens, output_tokens):
    files = json.loads((folder / HELD_OUT).read_text())[:num_prompts]
    prompts = [tokens[len(tokens) // 2 :][:prompt_tokens] for tokens in files]
    options = {"context": 1024, "host_cache": "off"} | options
    drafted = {}

    def print_row(label, temperature, answers):
        print(
            f"| {label} | {temperature} | {tokens_a_step(answers):.2f} | {tokens_a_second(answers):.0f} |", flush=True
        )

    print("| Speculation | Temperature | Tokens a step | Tokens a second |")
    for mode in ("on", "off", "ngram"):
        with tplocal.launch(folder, speculate=mode, **options) as model:
            # The policy learns its step costs from these.
            generate(model, [tokens[:prompt_tokens] for tokens in files[:2]], 1.0, output_tokens)
            for temperature in TEMPERATURES:
                print_row(mode, temperature, generate(model, prompts, temperature, output_tokens))
            for temperature in TEMPERATURES if mode == "on" else ():
                drafted[temperature] = generate(model, prompts, temperature, output_tokens, NUM_DRAFTS)
                print_row(f"MTP alone, {NUM_DRAFTS} drafts", temperature, drafted[temperature])
    print_acceptance(folder, prompts, drafted)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train")
    training.add_argument("folder", type=Path)
    training.add_argument("--seconds", type=float, default=120, help="of training, after the text has been prepared")
    training.add_argument("--megabytes", type=float, default=80, help="of text, at most")
    training.add_argument("--layers", type=int, default=52, help="enough that the host does not bound a plain step")
    training.add_argument("--batch", type=int, default=24)
    training.add_argument("--chunks", type=int, default=6, help=f"a sequence's length, in {CHUNK_TOKENS} tokens")
    training.add_argument("--eager", action="store_true", help="without a CUDA graph")
    measuring = commands.add_parser("measure")
    measuring.add_argument("folder", type=Path)
    measuring.add_argument("options", nargs="*", metavar="NAME=VALUE")
    measuring.add_argument("--prompts", type=int, default=12)
    measuring.add_argument("--prompt-tokens", type=int, default=128)
    measuring.add_argument("--output-tokens", type=int, default=256)
    given = parser.parse_args()

    if given.command == "train":
        train(
            given.folder,
            seconds=given.seconds,
            megabytes=given.megabytes,
            num_layers=given.layers,
            batch_size=given.batch,
            length=given.chunks * CHUNK_TOKENS,
            use_graph=not given.eager,
        )
    elif not (given.folder / HELD_OUT).exists():
        parser.error(f"{given.folder} has no trained model. Run `train` first.")
    else:
        options = dict(pair.split("=", 1) for pair in given.options)
        measure(given.folder, options, given.prompts, given.prompt_tokens, given.output_tokens)


if __name__ == "__main__":
    main()
