"""A drafter's own checkpoint as `--draft`: finding, refusing and downloading it, on one host and on several."""

import shutil
import threading
from unittest.mock import Mock

import pytest
from rich.console import Console
from safetensors.torch import load_file, save_file

from support.assistant import save_tiny_assistant
from support.drafters import save_with_mtp
from support.hub import COMMIT, fetch
from support.machines import machine
from support.shapes import SHAPES, write_config
from support.shards import cpu_plan
from tplocal.app.library.listing import local_models
from tplocal.app.render.plan_view import plan_view
from tplocal.core.checkpoint.checkpoint import fingerprint
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.errors import InputError, StoppedError
from tplocal.core.launch.multinode import protocol, worker_node
from tplocal.core.launch.multinode.head_node import MultiNodeCluster
from tplocal.core.settings import Settings

VERIFIER = {"speculators_config": {"verifier": {"name_or_path": "Qwen/Qwen3-8B"}}}
DFLASH = SHAPES["Qwen3-8B"] | {"architectures": ["DFlashDraftModel"]}
EAGLE = SHAPES["Llama-3.1-8B"] | {"architectures": ["LlamaForCausalLMEagle3"]}


@pytest.fixture(scope="module")
def assistant(tiny, tmp_path_factory):
    return save_tiny_assistant(tmp_path_factory.mktemp("assistant"), tiny("gemma4"))


@pytest.fixture
def published(hub, assistant):
    hub.files = {path.name: path.read_bytes() for path in assistant.iterdir()}
    return hub


@pytest.mark.slow
def test_a_drafter_is_downloaded_once_and_its_tensors_join_the_models(published, tiny):
    target = str(tiny("gemma4"))
    assert resolve(target, "owner/model").download_bytes == len(published.files["model.safetensors"])
    checkpoint = fetch(target, draft="owner/model")
    assert (checkpoint.draft_model, checkpoint.separate_drafter.commit) == (None, COMMIT)
    assert {"draft.pre_projection.weight", *checkpoint.tensors} <= checkpoint.rank_tensors.keys()

    published.fault = Mock(return_value=None)
    assert resolve(target, "owner/model") == checkpoint
    published.fault.assert_not_called()  # although it has no tokenizer
    assert [model.fit.status for model in local_models(machine()) if model.name == "owner/model"] == ["drafter"]


def test_a_drafter_for_another_model_is_refused_before_its_weights_are_touched(published, tiny):
    with pytest.raises(InputError, match=r"owner/model cannot be used with .*qwen3.*for Gemma 4") as refusal:
        resolve(str(tiny("qwen3")), "owner/model")
    assert (refusal.value.code, refusal.value.fix, published.sent) == ("bad-draft", (("draft", "none"),), 0)


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        (DFLASH, "Run the model that it was made for, and give this one as --draft."),
        ({"speculators_model_type": "dspark"} | VERIFIER, "Run Qwen/Qwen3-8B, and give this one as --draft."),
        ({"model_type": "gemma4_assistant"}, "Run the model that it was made for, and give this one as --draft."),
        (EAGLE, "Run the model that it was made for."),
    ],
)
def test_a_drafter_is_refused_as_the_model(tmp_path, config, remedy):
    with pytest.raises(InputError, match="no model but a drafter") as refusal:
        resolve(str(write_config(tmp_path, config)))
    assert refusal.value.remedy == remedy


@pytest.mark.parametrize("config", [EAGLE, {"speculators_model_type": "eagle3"}])
def test_eagle_is_refused_as_a_drafter(tiny, tmp_path, config):
    with pytest.raises(InputError, match=r"EAGLE drafters are not supported\. It was made for Qwen/Qwen3-8B"):
        resolve(str(tiny("qwen3")), str(write_config(tmp_path, config | VERIFIER)))


def test_the_plan_names_the_drafter(tiny, assistant):
    plan = cpu_plan(tiny("gemma4"), draft=str(assistant))
    console = Console(width=300, record=True)
    console.print(plan_view(plan))
    assert f"guessed by the assistant {assistant} (" in console.export_text()
    assert (plan.as_json()["drafter"], plan.as_json()["draft"]) == ("assistant", str(assistant))


def test_a_drafter_with_missing_weights_is_refused(tiny, assistant, tmp_path):
    weights = shutil.copytree(assistant, tmp_path / "drafter") / "model.safetensors"
    save_file({name: each for name, each in load_file(weights).items() if "post_projection" not in name}, weights)
    with pytest.raises(InputError, match=r"has no weights for post_projection\.weight"):
        resolve(str(tiny("gemma4")), str(weights.parent))


def test_a_draft_model_replaces_the_mtp_layer_and_leaves_out_its_own(tmp_path):
    folder = save_with_mtp(tmp_path)
    plan = cpu_plan(folder, draft=str(folder))
    assert (plan.drafter, plan.checkpoint.model.drafter, plan.checkpoint.draft.model.drafter) == ("model", None, None)


def test_every_host_opens_the_drafter_and_compares_it(tiny, assistant, tmp_path, monkeypatch):
    target = str(tiny("gemma4"))
    commands = []
    head = MultiNodeCluster("lo", None, threading.Event(), [])
    monkeypatch.setattr(head, "_broadcast", commands.append)
    own = fingerprint(head.fetch(resolve(target, str(assistant)), threading.Event(), print))

    def reply_with(draft):
        node = worker_node._WorkerNode(Settings(model=target, draft=str(draft)), "lo", None, Mock(), print)
        monkeypatch.setattr(node, "_next_command", Mock(side_effect=[*commands, StoppedError]))
        with pytest.raises(StoppedError):
            node.run()
        return node._head.send.call_args.args[0]

    monkeypatch.setattr(worker_node, "connect", Mock())
    monkeypatch.setattr(worker_node, "NodeConnection", Mock())
    copy = shutil.copytree(assistant, tmp_path / "copy")
    assert reply_with(copy) == protocol.CheckpointFetched(own)
    tensors = load_file(copy / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, copy / "model.safetensors")
    assert reply_with(copy).fingerprint != own
