"""A narrow Qwen3.5 with its MTP layer, written for training: few launches, none of which waits for the device.

Its parameters have the checkpoint's names. The residual stream is float32, and matmuls are in the given dtype.
"""

import torch
from torch.nn import functional

HIDDEN = 256
INTERMEDIATE = 768
HEAD_DIM = 64
ROTARY_DIM = 16
DELTA_HEAD_DIM = 128
CONV_TAPS = 4
# The delta rule is solved for so many tokens at once, so a training sequence is a multiple of it.
CHUNK_TOKENS = 64
ROPE_THETA = 10_000.0
EPS = 1e-6
FULL_ATTENTION_INTERVAL = 4
# The MTP layer is trained to feed on its own output for so many drafts.
NUM_DRAFTS = 3


def chunked_delta_rule(q, k, v, log_decay, beta):
    """The gated delta rule's chunkwise parallel form. q, k and v are [sequences, tokens, dim]; the others lack `dim`.

    Each chunk is an affine map of the recurrent state, so the only serial work is one matmul a chunk.
    """
    q, k, v, log_decay, beta = (each.unflatten(1, (-1, CHUNK_TOKENS)) for each in (q, k, v, log_decay, beta))
    dtype, identity = q.dtype, torch.eye(CHUNK_TOKENS, device=q.device)
    log_decay = log_decay.cumsum(-1)[..., None]
    decay_between = (log_decay - log_decay.mT).clamp(max=0).exp().tril()
    decay_before, decay_after = log_decay.exp(), (log_decay[..., -1:, :] - log_decay).exp()

    system = (k @ k.mT * decay_between * beta[..., None]).tril(-1) + identity
    inverse = torch.linalg.solve_triangular(system, identity.expand_as(system), upper=False) * beta[..., None, :]
    new_values = inverse.to(dtype) @ v
    read_keys = (inverse * decay_before.mT).to(dtype) @ k

    written_keys = (k * decay_after.to(dtype)).mT
    kept = decay_before[..., -1:, :] * torch.eye(k.shape[-1], device=k.device)
    transitions, additions = kept.to(dtype) - written_keys @ read_keys, written_keys @ new_values
    states = [torch.zeros_like(additions[:, 0])]
    for transition, addition in zip(transitions.unbind(1)[:-1], additions.unbind(1), strict=False):
        states.append(torch.baddbmm(addition, transition, states[-1]))
    states = torch.stack(states, dim=1)

    within = (q @ k.mT * decay_between).to(dtype) @ (new_values - read_keys @ states)
    return (within + (q * decay_before.to(dtype)) @ states).flatten(1, 2)


class TrainableHybrid:
    def __init__(self, num_layers, vocab_size, device, dtype):
        self.num_layers, self.vocab_size = num_layers, vocab_size
        self.parameters = {}
        self._device, self._dtype = device, dtype
        self._add("model.embed_tokens.weight", torch.randn(vocab_size, HIDDEN) * 0.2)
        self._add_linear("lm_head", vocab_size, HIDDEN)
        self._add_linear("mtp.fc", HIDDEN, 2 * HIDDEN)
        for norm in ("model.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"):
            self._add(f"{norm}.weight", torch.zeros(HIDDEN))
        for index, attends in enumerate(self._attending()):
            self._add_layer(f"model.layers.{index}.", attends)
        self._add_layer("mtp.layers.0.", attends=True)

    def config(self):
        rope = {"rope_type": "default", "rope_theta": ROPE_THETA, "partial_rotary_factor": ROTARY_DIM / HEAD_DIM}
        return {
            "model_type": "qwen3_5_text",
            "dtype": "bfloat16",
            "vocab_size": self.vocab_size,
            "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE,
            "num_hidden_layers": self.num_layers,
            "layer_types": ["full_attention" if attends else "linear_attention" for attends in self._attending()],
            "num_attention_heads": HIDDEN // HEAD_DIM,
            "num_key_value_heads": HIDDEN // HEAD_DIM,
            "head_dim": HEAD_DIM,
            "linear_num_key_heads": HIDDEN // DELTA_HEAD_DIM,
            "linear_num_value_heads": HIDDEN // DELTA_HEAD_DIM,
            "linear_key_head_dim": DELTA_HEAD_DIM,
            "linear_value_head_dim": DELTA_HEAD_DIM,
            "linear_conv_kernel_dim": CONV_TAPS,
            "rms_norm_eps": EPS,
            "rope_parameters": rope | {"mrope_section": [3, 3, 2]},
            "max_position_embeddings": 1024,
            "tie_word_embeddings": False,
            "mtp_num_hidden_layers": 1,
        }

    def losses(self, token_ids):
        """The model's cross-entropy, then each draft's KL divergence from the model: acceptance is agreement with it.

        `token_ids` is [sequences, tokens + 1].
        """
        embeddings = functional.embedding(token_ids[:, :-1], self.parameters["model.embed_tokens.weight"])
        residual = embeddings
        for index, attends in enumerate(self._attending()):
            residual = self._layer(f"model.layers.{index}.", residual, [] if attends else None)
        states = self._norm("model.norm", residual)
        logprobs = self._logprobs(states)
        losses = [functional.nll_loss(logprobs.flatten(0, 1), token_ids[:, 1:].flatten())]

        # Row i of each draft follows from state i. The last rows wrap round, and are left out of the loss.
        teacher, keys_and_values = logprobs.detach(), []
        for shift in range(1, NUM_DRAFTS + 1):
            embedded = self._norm("mtp.pre_fc_norm_embedding", embeddings.roll(-shift, 1))
            joined = torch.cat((embedded, self._norm("mtp.pre_fc_norm_hidden", states)), dim=-1)
            [residual] = self._project(joined, "mtp.", "fc")
            states = self._norm("mtp.norm", self._layer("mtp.layers.0.", residual.float(), keys_and_values))
            wanted = teacher[:, shift:]
            losses.append((wanted.exp() * (wanted - self._logprobs(states[:, :-shift]))).sum(-1).mean())
        return torch.stack(losses)

    def _attending(self):
        """The last layer has full attention, as in the published models."""
        return [(self.num_layers - 1 - index) % FULL_ATTENTION_INTERVAL == 0 for index in range(self.num_layers)]

    def _add(self, name, tensor):
        self.parameters[name] = tensor.to(self._device).requires_grad_()

    def _add_linear(self, name, outputs, inputs, gain=0.5):
        self._add(f"{name}.weight", torch.randn(outputs, inputs) * gain * inputs**-0.5)

    def _add_layer(self, prefix, attends):
        output_gain = 0.5 * (2 * self.num_layers) ** -0.5
        for norm in ("input_layernorm", "post_attention_layernorm"):
            self._add(f"{prefix}{norm}.weight", torch.zeros(HIDDEN))
        for name in ("gate", "up"):
            self._add_linear(f"{prefix}mlp.{name}_proj", INTERMEDIATE, HIDDEN)
        self._add_linear(f"{prefix}mlp.down_proj", HIDDEN, INTERMEDIATE, output_gain)
        if attends:
            for name, outputs in (("q", 2 * HIDDEN), ("k", HIDDEN), ("v", HIDDEN)):
                self._add_linear(f"{prefix}self_attn.{name}_proj", outputs, HIDDEN)
            for name in "qk":
                self._add(f"{prefix}self_attn.{name}_norm.weight", torch.zeros(HEAD_DIM))
            self._add_linear(f"{prefix}self_attn.o_proj", HIDDEN, HIDDEN, output_gain)
            return
        prefix, num_heads = f"{prefix}linear_attn.", HIDDEN // DELTA_HEAD_DIM
        for name, outputs in (("qkv", 3 * HIDDEN), ("z", HIDDEN), ("b", num_heads), ("a", num_heads)):
            self._add_linear(f"{prefix}in_proj_{name}", outputs, HIDDEN)
        self._add(f"{prefix}conv1d.weight", torch.randn(3 * HIDDEN, 1, CONV_TAPS) * CONV_TAPS**-0.5)
        self._add(f"{prefix}A_log", torch.zeros(num_heads))
        self._add(f"{prefix}dt_bias", torch.empty(num_heads).uniform_(-5, -1))  # memories of 3 to 150 tokens
        self._add(f"{prefix}norm.weight", torch.ones(DELTA_HEAD_DIM))
        self._add_linear(f"{prefix}out_proj", HIDDEN, HIDDEN, output_gain)

    def _norm(self, name, x, offset=1):
        scale = self.parameters[f"{name}.weight"] + offset
        return functional.rms_norm(x, x.shape[-1:], scale.to(x.dtype), EPS).to(self._dtype)

    def _project(self, x, prefix, *names):
        """Several projections of one input, in one matmul."""
        weights = [self.parameters[f"{prefix}{name}.weight"] for name in names]
        if len(weights) == 1:
            return [functional.linear(x, weights[0].to(x.dtype))]
        return functional.linear(x, torch.cat(weights).to(x.dtype)).split([len(each) for each in weights], dim=-1)

    def _logprobs(self, states):
        return self._project(states, "", "lm_head")[0].log_softmax(-1, dtype=torch.float32)

    def _layer(self, prefix, residual, keys_and_values):
        """Without `keys_and_values` it is a DeltaNet layer."""
        x = self._norm(f"{prefix}input_layernorm", residual)
        if keys_and_values is None:
            residual = residual + self._delta_net(f"{prefix}linear_attn.", x)
        else:
            residual = residual + self._attention(f"{prefix}self_attn.", x, keys_and_values)
        x = self._norm(f"{prefix}post_attention_layernorm", residual)
        gate, up = self._project(x, f"{prefix}mlp.", "gate_proj", "up_proj")
        return residual + self._project(functional.silu(gate) * up, f"{prefix}mlp.", "down_proj")[0]

    def _attention(self, prefix, x, keys_and_values):
        """`keys_and_values` has those of earlier drafts, and gains this one's.

        Row i of a later draft sees the first draft's rows up to i, and row i of each draft since.
        """
        length, draft = x.shape[1], len(keys_and_values)
        gated_queries, keys, values = self._project(x, prefix, "q_proj", "k_proj", "v_proj")
        queries, gates = gated_queries.unflatten(-1, (-1, 2, HEAD_DIM)).unbind(-2)
        queries = self._rotate(self._norm(f"{prefix}q_norm", queries), draft)
        keys = self._rotate(self._norm(f"{prefix}k_norm", keys.unflatten(-1, (-1, HEAD_DIM))), draft)
        keys_and_values.append((keys, values.unflatten(-1, (-1, HEAD_DIM))))
        keys, values = (torch.cat(each, dim=1).transpose(1, 2) for each in zip(*keys_and_values, strict=True))
        mask = None
        if draft:
            rows = torch.arange(length, device=x.device)
            mask = torch.cat([rows[:, None] >= rows, *[rows[:, None] == rows] * draft], dim=1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, attn_mask=mask, is_causal=not draft
        )
        return self._project((attended.transpose(1, 2) * gates.sigmoid()).flatten(2), prefix, "o_proj")[0]

    def _rotate(self, heads, first_position):
        """RoPE, on [sequences, tokens, heads, HEAD_DIM]."""
        positions = torch.arange(first_position, first_position + heads.shape[1], device=heads.device)
        exponents = torch.arange(0, ROTARY_DIM, 2, device=heads.device) / ROTARY_DIM
        angles = positions[:, None, None] * torch.full_like(exponents, ROPE_THETA).pow(-exponents)
        cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        first, second, rest = heads.split([ROTARY_DIM // 2, ROTARY_DIM // 2, HEAD_DIM - ROTARY_DIM], dim=-1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)

    def _delta_net(self, prefix, x):
        num_seqs = len(x)
        # b and a are so narrow that they would misalign the rows of the wide matmul.
        qkv, z = self._project(x, prefix, "in_proj_qkv", "in_proj_z")
        b, a = (each.float() for each in self._project(x, prefix, "in_proj_b", "in_proj_a"))
        log_decay = -self.parameters[f"{prefix}A_log"].exp() * functional.softplus(
            a + self.parameters[f"{prefix}dt_bias"]
        )
        taps = self.parameters[f"{prefix}conv1d.weight"].to(x.dtype)
        mixed = functional.conv1d(functional.pad(qkv.mT, (CONV_TAPS - 1, 0)), taps, groups=len(taps))
        heads = functional.silu(mixed).unflatten(1, (3, -1, DELTA_HEAD_DIM)).permute(1, 0, 2, 4, 3)
        q, k, v = heads.contiguous().flatten(1, 2).unbind()
        # An L2 norm is an RMS norm over the square root of the width.
        q, k = (functional.rms_norm(each, each.shape[-1:], eps=EPS / DELTA_HEAD_DIM) for each in (q, k))
        out = chunked_delta_rule(
            q / DELTA_HEAD_DIM, k * DELTA_HEAD_DIM**-0.5, v, log_decay.mT.flatten(0, 1), b.sigmoid().mT.flatten(0, 1)
        )
        out = self._norm(f"{prefix}norm", out, offset=0).unflatten(0, (num_seqs, -1)).transpose(1, 2).flatten(2)
        return self._project(out * functional.silu(z), prefix, "out_proj")[0]
