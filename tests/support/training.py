"""Train a `TrainableHybrid` on the Python sources that are installed here, and save it as a checkpoint."""

import json
import math
import random
import sysconfig
import time
from array import array
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.checkpoints import TEMPLATE
from support.trainable_hybrid import TrainableHybrid

# Beside the checkpoint: the token ids of files that training never saw.
HELD_OUT = "held_out.json"
_VOCAB_SIZE = 4096
_END = "<|end|>"
_MIN_FILE_BYTES, _MAX_FILE_BYTES = 2000, 40_000
_TOKENIZER_FILES = 400
_LEARNING_RATE = 2e-3
_WARM_UP_STEPS = 60
# The learning rate falls to zero over this last share of the time.
_DECAY_SHARE = 0.4
_DRAFT_WEIGHT = 0.3


def _read(path):
    return path.read_bytes()[:_MAX_FILE_BYTES].decode(errors="ignore")


def read_sources(megabytes):
    """Training texts, and held-out ones: every third of the standard library's larger single-file modules.

    Packages vendor copies of those, so no file with one of their names is trained on.
    """
    library = Path(sysconfig.get_path("stdlib"))
    held_out = [path for path in sorted(library.glob("[a-z]*.py")) if path.stat().st_size > 15_000][::3]
    excluded = {path.name for path in held_out}
    paths = sorted({path for root in (library, Path(torch.__file__).parents[1]) for path in root.rglob("*.py")})
    random.Random(0).shuffle(paths)
    texts, size = {}, 0
    for path in paths:
        if size > megabytes * 1e6:
            break
        if path.name not in excluded and path.is_file() and len(text := _read(path)) > _MIN_FILE_BYTES:
            texts[text] = None
            size += len(text)
    return list(texts), [_read(path) for path in held_out]


def train_tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCAB_SIZE,
        special_tokens=["<|start|>", _END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts[:_TOKENIZER_FILES], trainer)
    return tokenizer


def _token_stream(tokenizer, texts):
    stream = array("h")
    for start in range(0, len(texts), 512):
        for encoding in tokenizer.encode_batch_fast(texts[start : start + 512]):
            stream.extend([*encoding.ids, tokenizer.token_to_id(_END)])
    return torch.frombuffer(stream, dtype=torch.int16)


def _gradient_step(model, batch):
    """A function that computes the losses of `batch` as it then is, and leaves the gradients in the parameters."""

    def step():
        for parameter in model.parameters.values():
            parameter.grad = None
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            losses = model.losses(batch)
            (losses[0] + _DRAFT_WEIGHT * losses[1:].sum()).backward()
        return losses.detach()

    return step


def _captured(step):
    """The same as a CUDA graph, since a narrow model's launches cost more than its arithmetic."""
    main_stream, stream = torch.cuda.current_stream(), torch.cuda.Stream()
    stream.wait_stream(main_stream)
    with torch.cuda.stream(stream):
        for _ in range(2):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            losses = step()
    except RuntimeError as error:
        torch.cuda.set_stream(main_stream)
        print(f"Training without a CUDA graph, which failed: {error}", flush=True)
        return step

    def replay():
        graph.replay()
        return losses

    return replay


def _optimise(model, stream, batch, seconds, use_graph):
    parameters = list(model.parameters.values())
    groups = [
        {"params": [each for each in parameters if each.ndim == 2], "weight_decay": 0.1},
        {"params": [each for each in parameters if each.ndim != 2], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    windows = stream.unfold(0, batch.shape[1], 1)
    step = _gradient_step(model, batch)
    step = _captured(step) if use_graph else step

    started, num_steps, num_reports = time.monotonic(), 0, 0
    while (progress := (time.monotonic() - started) / seconds) < 1:
        batch.copy_(windows[torch.randint(len(windows), (len(batch),))])
        losses = step()
        num_steps += 1
        for group in optimiser.param_groups:
            group["lr"] = _LEARNING_RATE * min(num_steps / _WARM_UP_STEPS, 1, (1 - progress) / _DECAY_SHARE)
        if math.isfinite(torch.nn.utils.clip_grad_norm_(parameters, 1.0)):
            optimiser.step()
        if progress * 10 >= num_reports:
            num_reports += 1
            loss, *divergences = (f"{each:.2f}" for each in losses.tolist())
            print(f"Step {num_steps}: loss {loss}, the drafts' KL divergences {', '.join(divergences)}", flush=True)
    print(f"Trained on {num_steps * batch[:, 1:].numel():,} tokens in {num_steps} steps and {seconds:.0f} s.")


def train(folder, *, seconds, megabytes, num_layers, batch_size, length, use_graph):
    torch.manual_seed(0)
    texts, held_out = read_sources(megabytes)
    tokenizer = train_tokenizer(texts)
    stream = _token_stream(tokenizer, texts)
    print(f"{len(stream):,} tokens in {len(texts):,} files; {len(held_out)} more files are held out.", flush=True)

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    model = TrainableHybrid(num_layers, tokenizer.get_vocab_size(), device, dtype)
    batch = torch.zeros(batch_size, length + 1, dtype=torch.int64, device=device)
    _optimise(model, stream, batch, seconds, use_graph and on_gpu)

    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: each.detach().to("cpu", torch.bfloat16) for name, each in model.parameters.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config() | {"eos_token_id": tokenizer.token_to_id(_END)}))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END, "chat_template": TEMPLATE}))
    (folder / HELD_OUT).write_text(json.dumps([each.ids for each in tokenizer.encode_batch(held_out)]))
