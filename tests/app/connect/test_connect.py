"""`tplocal connect`, with a stand-in for each client that reports how it was started."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml

from support.scripted_api import Rank, scripted_instance
from tplocal.app.cli.commands.connect import connect
from tplocal.app.connect.agents import AGENTS
from tplocal.app.connect.endpoint import Endpoint, find_endpoint
from tplocal.app.connect.starting import proxy_exemption
from tplocal.core.errors import InputError, RankError

MODEL = '-o/it\'s "a" $(touch x) `b` \\n {env:HOME} {file:c} #: é🙂'
KEY = "k'\"$HOME`id`\\{env:HOME}#"
CONTEXT = 512
STAND_IN = f"""#!/bin/sh
grep SigIgn /proc/$$/status >&2
exec {shlex.quote(sys.executable)} -S -c '
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit(7)' "$@"
"""


@pytest.fixture
def home(own_home, tmp_path, monkeypatch):
    """An empty HOME, and the stand-ins on the PATH."""
    (tmp_path / "bin").mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    return tmp_path / "home"


@pytest.fixture
def instance(home, tiny):
    with scripted_instance(tiny(), Rank(), "first", served_model_name=MODEL, api_key=KEY, context=CONTEXT) as instance:
        instance.session.wait_until_ready()
        yield instance


@pytest.fixture
def printed(instance, capsys):
    def settings(client, *arguments):
        connect(client, list(arguments), only_print=True)
        return capsys.readouterr().out

    return settings


def run_in_shell(commands):
    return json.loads(subprocess.run(["sh", "-c", commands], capture_output=True, check=False).stdout)


@pytest.mark.slow
def test_the_client_takes_over_with_its_own_arguments_and_a_key_that_works(instance, home, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    own = ["--print", "--help", "--", "two words"]
    command = [sys.executable, "-m", "tplocal", "connect", "claude", "--instance", "first", "--", *own]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    arguments, variables = json.loads(ended.stdout)
    assert (ended.returncode, arguments) == (7, own)
    assert not {"ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK"} & set(variables)
    assert "--context 64k" in ended.stderr
    ignored_signals = int(ended.stderr.split()[-1], 16)
    assert not ignored_signals & 1 << (signal.SIGPIPE - 1)

    body = {"model": variables["ANTHROPIC_MODEL"], "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
    headers = {"authorization": f"Bearer {variables['ANTHROPIC_AUTH_TOKEN']}"}
    answer = httpx.post(f"{variables['ANTHROPIC_BASE_URL']}/v1/messages", json=body, headers=headers, trust_env=False)
    assert answer.json()["model"] == MODEL
    assert not list(home.iterdir())


def test_every_agent_gets_the_model_the_key_and_the_context_as_text(instance, printed, home):
    url = instance.status().api_url
    started = {name: run_in_shell(printed(name, "its own")) for name in AGENTS}
    for arguments, _ in started.values():
        assert arguments.pop() == "its own"
        assert not any("`id`" in each for each in arguments)
    assert not list(home.iterdir())

    _, claude = started["claude"]
    assert (claude["ANTHROPIC_BASE_URL"] + "/v1", claude["ANTHROPIC_AUTH_TOKEN"]) == (url, KEY)
    assert claude["ANTHROPIC_MODEL"] == claude["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == MODEL
    assert (claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], claude["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("512", "128")

    arguments, variables = started["codex"]
    codex = tomllib.loads("\n".join(each.removeprefix("--config=") for each in arguments))
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], provider["base_url"], variables[provider["env_key"]]) == (MODEL, url, KEY)
    assert (codex["model_context_window"], codex["model_auto_compact_token_limit"]) == (512, 384)

    text = started["opencode"][1]["OPENCODE_CONFIG_CONTENT"]
    assert "{env:" not in text
    assert "{file:" not in text
    opencode = json.loads(text)
    provider_name, _, model = opencode["model"].partition("/")
    provider = opencode["provider"][provider_name]
    assert (model, provider["options"]) == (MODEL, {"baseURL": url, "apiKey": KEY})
    assert provider["models"][MODEL]["limit"] == {"context": 512, "output": 128}

    arguments, variables = started["aider"]
    aider = dict(each.split("=", 1) for each in arguments)
    assert (aider["--model"], aider["--openai-api-base"]) == (f"openai/{MODEL}", url)
    assert variables["AIDER_OPENAI_API_KEY"] == KEY
    assert json.loads(Path(aider["--model-metadata-file"]).read_text())[aider["--model"]]["max_input_tokens"] == 384


def test_the_printed_settings_of_apps_read_back(instance, printed):
    url = instance.status().api_url
    _, webui = run_in_shell(printed("open-webui") + "aider")
    assert (webui["OPENAI_API_BASE_URL"], webui["OPENAI_API_KEY"]) == (url, KEY)

    cline = {name: value.strip() for name, value in (line.split(":", 1) for line in printed("cline").splitlines())}
    assert [cline[name] for name in ("Base URL", "API Key", "Model ID", "Context Window Size")] == [
        url,
        KEY,
        MODEL,
        "512",
    ]

    [model] = yaml.safe_load(printed("continue"))["models"]
    assert (model["model"], model["apiBase"], model["apiKey"]) == (MODEL, url, KEY)
    assert model["defaultCompletionOptions"] == {"contextLength": 512, "maxTokens": 128}

    [model] = yaml.safe_load(printed("litellm"))["model_list"]
    assert model["litellm_params"] == {"model": f"hosted_vllm/{MODEL}", "api_base": url, "api_key": KEY}
    assert model["model_info"]["max_input_tokens"] == 384


def test_what_cannot_be_started_says_what_to_do(home, monkeypatch):
    with pytest.raises(InputError, match=r"No instance is running.*tplocal serve"):
        connect("codex")
    with pytest.raises(InputError, match=r"No client is named cursor.*claude, codex"):
        connect("cursor")
    with pytest.raises(InputError, match="tplocal connect cline --print"):
        connect("cline")
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(InputError, match=r"Codex is not installed.*npm install -g @openai/codex"):
        connect("codex")


def test_one_of_several_instances_is_named_and_must_have_an_api(instance, tiny):
    with scripted_instance(tiny(), Rank(), "second", context=256) as second:
        second.session.wait_until_ready()
        with pytest.raises(InputError, match="--instance: first, second"):
            find_endpoint(None, pytest.fail)
        assert find_endpoint("second", pytest.fail) == Endpoint(second.status().api_url, str(tiny()), "none", 256)
        for listens, reached in [("0.0.0.0", "127.0.0.1"), ("[::]", "[::1]"), ("10.0.0.0", "10.0.0.0")]:
            second.monitor.set(api_url=f"http://{listens}:80/v1")
            assert find_endpoint("second", pytest.fail).url == f"http://{reached}:80/v1"
        second.monitor.set(api_url="")
        with pytest.raises(InputError, match="second has no API"):
            find_endpoint("second", pytest.fail)


def test_a_launch_that_is_not_ready_is_waited_for(home, tiny):
    rank = Rank()
    rank.may_start.clear()
    with scripted_instance(tiny(), rank, context=256):
        assert find_endpoint(None, lambda status: rank.may_start.set()).context == 256
        assert rank.may_start.is_set()


def test_a_launch_that_fails_meanwhile_gives_its_cause(home, tiny, monkeypatch):
    watched = threading.Event()

    def fail_once_watched(*arguments):
        watched.wait(60)
        raise RankError("Rank 0 ran out of memory.")

    rank = Rank()
    monkeypatch.setattr(rank, "run", fail_once_watched)
    with scripted_instance(tiny(), rank), pytest.raises(RankError, match="out of memory"):
        find_endpoint(None, lambda status: watched.set())


@pytest.mark.parametrize(
    ("variables", "exempt"),
    [
        ({}, None),
        ({"HTTP_PROXY": "http://proxy"}, "127.0.0.1"),
        ({"all_proxy": "socks5://proxy", "NO_PROXY": ".corp"}, ".corp,127.0.0.1"),
        ({"http_proxy": "http://proxy", "no_proxy": "*"}, None),
    ],
)
def test_requests_go_past_a_proxy(monkeypatch, variables, exempt):
    monkeypatch.setattr(os, "environ", variables)
    assert proxy_exemption("127.0.0.1") == ({"no_proxy": exempt, "NO_PROXY": exempt} if exempt else {})


def test_opencode_keeps_the_users_own_inline_config(monkeypatch):
    endpoint = Endpoint("http://127.0.0.1:1/v1", "m", "{env:HOME}", CONTEXT)
    own = {"permission": {"bash": "deny"}, "model": "other/m", "provider": {"other": {"apiKey": "{env:OTHER}"}}}
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(own))
    text = AGENTS["opencode"].invocation(endpoint).variables["OPENCODE_CONFIG_CONTENT"]
    config = json.loads(text)
    assert (config["permission"], config["model"]) == (own["permission"], "tplocal/m")
    assert list(config["provider"]) == ["other", "tplocal"]
    assert "{env:OTHER}" in text
    assert "{env:HOME}" not in text

    for broken in ("[]", '{"provider": 1}', "{} // mine"):
        monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", broken)
        with pytest.raises(InputError, match="OPENCODE_CONFIG_CONTENT is set"):
            AGENTS["opencode"].invocation(endpoint)
