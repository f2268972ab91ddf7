import json
import os

import pytest

from support.machines import card, machine
from support.processes import Launcher, alive, run_cli
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.errors import InputError
from tplocal.core.settings import Settings
from tplocal.core.units import GIB
from tplocal.profiles.machine_file import built_in_names, export_machine, load_machine
from tplocal.profiles.store import load_profile, named_path, profile_names, save_profile

TEXT = 'version = 1\nmodel = "a/b"\ngpus = ["0", "1"]\ntp = 2\ncontext = 32768\nshare_gpu = true\n'
EXPECTED = Settings(model="a/b", gpus=("0", "1"), tp=2, context=32_768, share_gpu=True)
PAIR = machine("3090", "4090")


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def stored(data, name="mine"):
    named_path(name).parent.mkdir(parents=True, exist_ok=True)
    named_path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        'Model = " a/b "\nGPUS = "0, 1"\nTP = "2"\nContext = "32K"\nshare-gpu = "Yes"\ndtype = "AUTO"',
        "model = a/b\ngpus = 0, 1  # both\ntp = 2.0\ncontext = 32K\nshare_gpu = True",
        'version = "1"\nmodel = \u201ca/b\u201d\ngpus = [0, 1]\ntp = 2\ncontext = "32,768"\nshare_gpu = 1\n',
    ],
    ids=range(4),
)
def test_files_as_people_type_them(data):
    assert load_profile(stored(data)).settings({}) == EXPECTED


@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["bare", "bom"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_files_as_editors_save_them(tmp_path, encoding, bom):
    for line_end in ("\n", "\r\n", "\r"):
        profile = f'{bom}# ═══ 🚀{line_end}model = "/home/jürgen/模型"{line_end}'
        assert load_profile(stored(profile.encode(encoding))).settings({}) == Settings(model="/home/jürgen/模型")
        (tmp_path / "m.toml").write_bytes(f'{bom}name = "Büro"{line_end}ram = "9 GiB"'.encode(encoding))
        opened = load_machine(str(tmp_path / "m.toml"))
        assert (opened.name, opened.ram_bytes) == ("Büro", 9 * GIB)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('model = "a"\n\nContxt = 5', "line 3: there is no key named 'contxt'. Did you mean context"),
        ('model = "a"\ntensor-parallel-size = 2', "line 2.*Did you mean tp"),
        ('model = "a"\n[server]\nport = 1', "line 2: there is no key named 'server'"),
        ('model = "a"\ntp = 0', "line 2: tp cannot be 0"),
        ('model = "a"\ntp = true', "line 2: tp cannot be True"),
        ('model = "a"\ncontext = 8.192', "line 2: context cannot be 8.192"),
        ('model = "a"\ntp = 1\nTP = 2', "line 3: TP is set twice"),
        ('model = "a"\ntp = 1\ntp = 2\n', "line 3: tp is set twice"),
        ('tp = 1\nmodel = "a', "line 2: this is not valid TOML"),
        ("tp = 1", "model is missing"),
        ("version = 2\nfuture = 1", "format version 2.*Upgrade"),
        (b'model = "caf\xe9"', "line 1: this is not UTF-8"),
        ("tp = 2\rmodel = \u201ca/b\u201d".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"\xef\xbb\xbftp = 2\n\xe9 = 1", "line 2: this is not UTF-8"),
        ('tp = 2\r\nmodel = "a"'.encode("utf-16")[:-1], r"line 2: this is not UTF-16-LE text \(truncated data"),
    ],
)
def test_mistakes_get_their_line_and_are_never_overwritten(text, words):
    before = named_path(stored(text)).read_bytes()
    for action in (lambda: load_profile("mine"), lambda: save_profile("mine", {"model": "b"}, PAIR)):
        with pytest.raises(InputError, match=words):
            action()
    assert named_path("mine").read_bytes() == before


def test_folders_are_found_from_home_and_from_the_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "weights").symlink_to(tiny())
    for model in ("~/weights", "weights"):
        (tmp_path / "p.toml").write_text(f'model = "{model}"')
        assert resolve(load_profile("~/p.toml").settings({}).model).folder.samefile(tiny())


def test_cards_are_saved_by_uuid_and_survive_renumbering():
    save_profile("mine", {"model": "a/b", "gpus": "1"}, PAIR)
    profile = load_profile("mine")
    assert profile.settings({}).gpus == (PAIR.gpus[1].uuid,)
    assert [saved.name for saved in profile.hardware] == ["4090"]
    profile.check_cards(machine(card(0, "4090", uuid=PAIR.gpus[1].uuid)))


def test_a_card_that_is_gone_gets_its_equivalent():
    save_profile("mine", {"model": "a/b"}, PAIR)
    with pytest.raises(InputError, match=r"uses 4090 \(GPU-11ab-4090\).*GPU 3 \(4090\): add --gpus 0,3"):
        load_profile("mine").check_cards(machine("3090", "3060", "A100", "4090"))
    with pytest.raises(InputError, match="No equivalent"):
        load_profile("mine").check_cards(machine("3090", "3060"))


def test_saving_again_keeps_comments_other_keys_and_links(tmp_path):
    stored('# Évening model\r\nModel = "a/b"  # for now\r\nport = 9000\r\nTP = 2\r\n'.encode("utf-16"))
    named_path("mine").rename(tmp_path / "dotfile")
    named_path("mine").symlink_to(tmp_path / "dotfile")
    save_profile("mine", {"model": 'odd "name"', "tp": "auto", "context": "4096", "api_key": "k"}, PAIR)
    assert (tmp_path / "dotfile").read_bytes().decode().split("\r\n")[:4] == [
        "# Évening model",
        r'Model = "odd \"name\""  # for now',
        "port = 9000",
        'TP = "auto"',
    ]
    assert load_profile("mine").settings({}) == Settings(model='odd "name"', port=9000, context=4096, api_key="k")
    assert (tmp_path / "dotfile").stat().st_mode & 0o777 == 0o600


def test_one_option_changes_alone_and_a_contradiction_is_not_saved():
    stored('model = "a/b"\napi_key\xa0= 123456\nsplit = [\n  2,  # the big one\n  1,\n]\n')
    save_profile("mine", {"split": "2,1", "port": "1"}, PAIR)
    assert "# the big one" in named_path("mine").read_text()
    with pytest.raises(InputError, match="at least one context"):
        save_profile("mine", {"context": "8k", "cache": "1k"}, PAIR)
    assert load_profile("mine").settings({}) == Settings(model="a/b", api_key="123456", split=(2, 1), port=1)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full(fd):
        raise OSError(28, "No space left on device")

    stored(TEXT)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        save_profile("mine", {"model": "c/d"}, PAIR)
    assert [path.read_text() for path in named_path("mine").parent.iterdir()] == [TEXT]


@pytest.mark.parametrize("name", ["../escape", "", ".hidden", "a b"])
def test_a_name_cannot_leave_the_folder(name):
    with pytest.raises(InputError, match="cannot name a profile"):
        save_profile(name, {"model": "a/b"}, PAIR)


@pytest.mark.slow
def test_a_profile_from_saving_to_serving_to_removal(tiny):
    assert run_cli("profile", "save", "mine", tiny(), "--gpus", "cpu", "--tp", 2, "--api-key", "sesame").returncode == 0
    stored("[", "broken")
    listing = run_cli("profile", "list").stdout
    assert str(tiny()) in listing
    assert "unreadable" in listing
    shown = run_cli("profile", "show", "mine").stdout
    assert "tp = 2" in shown
    assert "sesame" not in shown
    assert json.loads(run_cli("plan", "--profile", "mine", "--tp", 3, "--json").stdout)["tp"] == 3

    with Launcher("--profile", "mine", "--context", 100) as launcher:
        models = launcher.client(headers={"Authorization": "Bearer sesame"}).get("/v1/models").json()
        assert models["data"][0]["max_model_len"] == 100
        ranks = launcher.ranks(2)
        launcher.process.terminate()
        assert launcher.exit_status() == 0
        assert not any(map(alive, ranks))
        assert "\x1b" not in launcher.output

    assert "Did you mean mine?" in run_cli("--profile", "mien").stderr
    assert run_cli("profile", "remove", "mine").returncode == 0
    assert profile_names() == ["broken"]


def test_a_machine_can_be_written_as_its_cards():
    mixed = load_machine("2x3090+3060")
    assert [gpu.short_name for gpu in mixed.gpus] == ["RTX 3090", "RTX 3090", "RTX 3060"]
    assert (set(mixed.links.values()), set(load_machine("2xH100").links.values())) == ({"pcie"}, {"nvlink"})
    for text, words in (("2x3090+3061", "the card 3061"), ("65x3090", "at most 64"), ("3090+", "neither a file")):
        with pytest.raises(InputError, match=words):
            load_machine(text)


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_machines_have_the_cards_in_their_name(name):
    assert len(load_machine(name).gpus) == int(name.partition("x")[0])


def test_an_exported_machine_reads_back(tmp_path):
    original = machine(
        card(0, "3090", used_mib=900, numa=0, pcie_width=4), card(2, "3090"), card(3, "T4"), links={(0, 2): "nvlink"}
    )
    (tmp_path / "m.toml").write_text(export_machine(original))
    copy = load_machine(str(tmp_path / "m.toml"))
    assert (copy.gpus, copy.ram_bytes, copy.shm_bytes, copy.driver) == (original.gpus, 256 * GIB, 32 * GIB, "580.95")
    assert copy.links == {(0, 2): "nvlink", (0, 3): "pcie", (2, 3): "pcie"}

    (tmp_path / "here.toml").write_text(run_cli("machine", "export").stdout)
    assert load_machine(str(tmp_path / "here.toml")).ram_bytes > 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('ram = 64\n[[gpu]]\nmemory = "8 GiB"', "line 1: ram cannot be 64"),
        ('ram = "9g"\n[[gpu]]\nmemory = "8 GiB"\n[[gpu]]\nmemory = "lots"', "line 5: memory cannot be 'lots'"),
        ('ram = "9g"\n[[gpu]]\nmemory = "8 GiB"\nbandwith = 5', "line 4.*Did you mean bandwidth_gb_s"),
        ('ram = "9g"\n[[gpu]]\nmemory = "8 GiB"\nused = "9 GiB"', "line 4: used is more"),
        ('ram = "9g"\nnvlink = [[0, 5]]', "line 2: nvlink cannot be"),
    ],
)
def test_mistakes_in_a_machine_file_get_their_line(tmp_path, text, words):
    (tmp_path / "m.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_machine(str(tmp_path / "m.toml"))
