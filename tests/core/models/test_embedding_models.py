"""Describing, downloading and planning sentence-transformers checkpoints, and running one on a GPU."""

import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download

from support.api import serving
from support.checkpoints import edit_json
from support.embedders import HIDDEN, MAX_TOKENS, Reference, module, save_embedder
from support.hub import Hub, fetch
from support.machines import machine
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.client.session import Session
from tplocal.core.errors import InputError
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import Settings

POOLING = "1_Pooling/config.json"
DENSE = "2_Dense/config.json"
TRANSFORMER = "sentence_bert_config.json"
FIRST_TWO = [module("Transformer"), module("Pooling", "1_Pooling")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), dense=10)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_it_is_planned_on_one_card_in_float32_without_a_cache(saved):
    checkpoint = resolve(str(saved))
    plan = make_plan(checkpoint, machine("3090", "3090"), Settings())
    facts = plan.as_json()
    assert plan.embeds
    assert (facts["tp"], facts["dtype"], facts["embedding_dimensions"]) == (1, "float32", 10)
    assert (facts["context"], facts["max_context"], facts["cache_tokens"]) == (MAX_TOKENS, 64, 0)
    assert facts["ranks"][0]["weights_bytes"] == 4 * (plan.parameters + 10 * (HIDDEN + 1))
    assert not checkpoint.problems
    with pytest.raises(InputError, match="runs on one device"):
        make_plan(checkpoint, machine("3090", "3090"), Settings(tp=2))


@pytest.mark.gpu
def test_a_gpu_gives_transformers_vectors(saved):
    texts = ["", "Größe 模型", *("Some Text, and more text than that here"[:length] for length in range(1, 40))]
    with Session(Settings(model=str(saved), gpus=("0",))) as session:
        session.start()
        session.wait_until_ready()
        with serving(session) as http:
            answer = http.post("/v1/embeddings", json={"input": texts}).raise_for_status().json()
    reference = Reference(saved)
    expected = torch.stack([reference.vector(reference.tokens(text)) for text in texts])
    torch.testing.assert_close(torch.tensor([each["embedding"] for each in answer["data"]]), expected)


def test_older_flags_concatenate_in_the_librarys_order(folder):
    (folder / "modules.json").write_text(json.dumps(FIRST_TWO))
    edit_json(folder / POOLING, pooling_mode_max_tokens=True, pooling_mode_cls_token=True)
    embedder = resolve(str(folder)).model.embedder
    assert (embedder.pooling_modes, embedder.dimensions) == (("cls", "max", "mean"), 3 * HIDDEN)


def test_no_context_reaches_past_the_last_position(folder):
    edit_json(folder / TRANSFORMER, max_seq_length=1000)
    edit_json(folder / "config.json", model_type="xlm-roberta", pad_token_id=1)
    model = resolve(str(folder)).model
    assert (model.native_context, model.max_context) == (62, 62)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("modules.json", [*FIRST_TWO, module("LayerNorm", "x")], "the module 'LayerNorm'"),
        ("modules.json", [module("custom_st.Transformer"), FIRST_TWO[1]], "the module 'custom_st.Transformer'"),
        ("modules.json", FIRST_TWO[:1], r"the sequence of modules \[Transformer\]"),
        ("modules.json", [*FIRST_TWO, module("Dense", "../other")], "outside the model's"),
        ("modules.json", [*FIRST_TWO, module("Dense", "absent")], "absent/config.json is missing"),
        ("modules.json", [{"path": ""}], "missing required field `type`"),
        (POOLING, {"pooling_mode": "median"}, "'median'"),
        (DENSE, {"activation_function": "custom.Tanh"}, "the activation 'custom.Tanh'"),
        (DENSE, {"use_residual": True}, "Dense module with its own use_residual"),
        (DENSE, {"in_features": 7}, f"takes 7 features, and is given {HIDDEN}"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "its own transformer_task"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "not among its prompts"),
        ("config.json", {"auto_map": {"AutoModel": "modeling.OwnBert"}}, "needs code from its repository"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantised weights"),
    ],
)
def test_what_is_not_run_is_refused_by_name(folder, name, change, words):
    if isinstance(change, list):
        (folder / name).write_text(json.dumps(change))
    else:
        edit_json(folder / name, **change)
    with pytest.raises(InputError, match=words):
        resolve(str(folder))


@pytest.mark.slow
def test_a_snapshot_that_transformers_left_gains_the_modules(saved, tmp_path, monkeypatch):
    with Hub(saved, tmp_path) as hub:
        hub.use_in_this_process(monkeypatch)
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download("owner/model", name)
        checkpoint = fetch()
        hub.shutdown()
    assert checkpoint.model == resolve(str(saved)).model
    assert (checkpoint.folder / "2_Dense/model.safetensors").read_bytes() == hub.files["2_Dense/model.safetensors"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve("owner/model").model == checkpoint.model
