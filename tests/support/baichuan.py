"""Baichuan2 written out plainly from its published description, sharing no code with tplocal."""

import json
import math
from types import SimpleNamespace

import torch
from torch.nn import functional


def slopes(heads):
    power = 2 ** math.floor(math.log2(heads))
    first = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return torch.tensor(first + [2 ** (-4 * (2 * extra + 1) / power) for extra in range(heads - power)])


def weight_shapes(config):
    hidden, channels = config["hidden_size"], config["intermediate_size"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.W_pack": (3 * hidden, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (channels, hidden),
        "mlp.up_proj": (channels, hidden),
        "mlp.down_proj": (hidden, channels),
    }
    shapes = {
        f"model.layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()
    }
    table = (config["vocab_size"], hidden)
    shapes |= {"model.embed_tokens": table, "model.norm": (hidden,), "lm_head": table}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class PlainBaichuan(torch.nn.Module):
    def __init__(self, folder, dtype):
        super().__init__()
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        self.device = torch.device("cpu")
        self.weights = {
            name: tensor.to(dtype) for path in folder.glob("*.bin") for name, tensor in torch.load(path).items()
        }

    def _norm(self, x, name):
        unit = x.float() / (x.float().square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
        return unit.to(x.dtype) * self.weights[f"{name}.weight"]

    def _attention(self, packed):
        heads, places = self.config.num_attention_heads, torch.arange(len(packed))
        queries, keys, values = packed.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        size, distance = queries.shape[-1], places[None] - places[:, None]
        bias = slopes(heads)[:, None, None] * distance
        if hasattr(self.config, "max_position_embeddings"):
            turn = torch.polar(torch.tensor(1.0), places[:, None] * 10_000 ** (-torch.arange(0, size, 2) / size))
            turned = (torch.complex(*x.float().chunk(2, -1)) * turn for x in (queries, keys))
            queries, keys = (torch.cat([x.real, x.imag], -1).to(packed.dtype) for x in turned)
            bias = torch.zeros_like(bias)
        scores = (queries @ keys.mT / size**0.5 + bias).masked_fill(distance > 0, -math.inf)
        return (scores.softmax(-1).to(packed.dtype) @ values).transpose(0, 1).flatten(1)

    def forward(self, ids):
        x = self.weights["model.embed_tokens.weight"][ids[0]]
        for index in range(self.config.num_hidden_layers):
            prefix = f"model.layers.{index}."

            def times(x, name, prefix=prefix):
                return x @ self.weights[f"{prefix}{name}.weight"].T

            x = x + times(
                self._attention(times(self._norm(x, prefix + "input_layernorm"), "self_attn.W_pack")),
                "self_attn.o_proj",
            )
            y = self._norm(x, prefix + "post_attention_layernorm")
            x = x + times(functional.silu(times(y, "mlp.gate_proj")) * times(y, "mlp.up_proj"), "mlp.down_proj")
        head = self.weights["lm_head.weight"]
        return SimpleNamespace(logits=(self._norm(x, "model.norm") @ (head / head.norm(dim=1, keepdim=True)).T)[None])
