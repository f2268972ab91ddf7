"""/v1/embeddings, from the openai package to a real rank, against transformers."""

import queue
import signal

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.api import serving
from support.embedders import END, MAX_TOKENS, START, Reference, save_embedder
from support.processes import eventually
from support.scripted_api import connect, raw_post
from tplocal.app.cli.chat_backends import OwnLaunch
from tplocal.app.cli.plain_chat import require_chat
from tplocal.core.client.session import Session
from tplocal.core.errors import InputError
from tplocal.core.launch.events import RequestEnded
from tplocal.core.settings import Settings

WIDTH = 10
PROMPTS = {"prompts": {"query": "Q: ", "document": "Text: "}, "default_prompt_name": "document"}
POISON = 300  # a token whose weights are not finite
ASK = [{"role": "user", "content": "Hi"}]


class Served:
    def __init__(self, folder):
        self.reference = Reference(folder)
        self.ended = queue.Queue()
        settings = Settings(model=str(folder), gpus="cpu", max_batch=1, served_model_name=("vectors",))
        self.session = Session(settings, lambda event: isinstance(event, RequestEnded) and self.ended.put(event))

    def embed(self, inputs, extra=None, **options):
        answer = self.gpt.embeddings.create(model="vectors", input=inputs, extra_body=extra, **options)
        assert [each.index for each in answer.data] == list(range(len(answer.data)))
        return torch.tensor([each.embedding for each in answer.data]), answer.usage

    def expected(self, token_lists, unpooled=0):
        return torch.stack([self.reference.vector(tokens, unpooled) for tokens in token_lists])

    def of_texts(self, texts, prompt="Text: ", limit=MAX_TOKENS):
        return self.expected([self.reference.tokens(prompt + text, limit) for text in texts], 1 + len(prompt))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_embedder(tmp_path_factory.mktemp("embedder"), dense=WIDTH, settings=PROMPTS)
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean", "include_prompt": false}')
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][POISON] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    served = Served(folder)
    with served.session as session:
        session.start()
        session.wait_until_ready()
        with serving(session, max_queue=1) as served.http:
            transport = openai.DefaultHttpxClient(trust_env=False)
            url = f"{served.http.base_url}/v1"
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=transport) as served.gpt:
                yield served


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_texts_of_many_lengths_get_transformers_vectors_in_order(served, options):
    texts = ["", "Größe 模型", *("Some Text, and more text than that here"[: index * 7 % 39] for index in range(150))]
    vectors, usage = served.embed(texts, **options)
    torch.testing.assert_close(vectors, served.of_texts(texts))
    assert usage.prompt_tokens == usage.total_tokens == sum(len(f"Text: {text}".encode()) + 2 for text in texts)


def test_a_string_token_ids_and_a_named_prompt(served):
    torch.testing.assert_close(served.embed("One")[0], served.of_texts(["One"]))
    torch.testing.assert_close(served.embed("One", {"prompt_name": "query"})[0], served.of_texts(["One"], "Q: "))
    torch.testing.assert_close(served.embed([5, 6, 7])[0], served.expected([[5, 6, 7]]))
    torch.testing.assert_close(served.embed([[5], [8] * MAX_TOKENS])[0], served.expected([[5], [8] * MAX_TOKENS]))


def test_fewer_dimensions_have_unit_length_again(served):
    start = served.of_texts(["One"])[:, :4]
    torch.testing.assert_close(served.embed("One", dimensions=4)[0], start / start.norm())


def test_truncation_is_asked_for_and_keeps_the_closing_token(served):
    texts = ["Short", "Long " * 20, "Longer " * 20_000]
    with pytest.raises(openai.BadRequestError, match=f"index 1 has 108 tokens, and the model takes {MAX_TOKENS}"):
        served.embed(texts)
    torch.testing.assert_close(served.embed(texts, {"truncate": True})[0], served.of_texts(texts))
    torch.testing.assert_close(served.embed(texts, {"truncate_prompt_tokens": -1})[0], served.of_texts(texts))
    torch.testing.assert_close(served.embed(texts, {"truncate_prompt_tokens": 20})[0], served.of_texts(texts, limit=20))
    cut, _ = served.embed([START, *[9] * 99, END], {"truncate": True})
    torch.testing.assert_close(cut, served.expected([[START, *[9] * (MAX_TOKENS - 2), END]]))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "has 0 inputs"),
        ({"input": ["a"] * 2049}, "from 1 to 2,048"),
        ({"input": [[1], []]}, "index 1 is empty"),
        ({"input": ["a", [1]]}, "mixes"),
        ({"input": [100_000]}, "token id 100000"),
        ({"input": [-1]}, "token id -1"),
        ({"input": "a", "dimensions": WIDTH + 1}, f"from 1 to {WIDTH}"),
        ({"input": "a", "dimensions": 0}, f"from 1 to {WIDTH}"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "other"}, "'query' or 'document'"),
    ],
)
def test_a_bad_request_is_told_why(served, body, words):
    response = served.http.post("/v1/embeddings", json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("limit", ["MAX_TOTAL_TOKENS", "MAX_TOTAL_NUMBERS"])
def test_a_request_is_limited_as_a_whole(served, monkeypatch, limit):
    monkeypatch.setattr(f"tplocal.core.client.embeddings.{limit}", 2 * WIDTH)
    assert len(served.embed([[1] * WIDTH] * 2)[0]) == 2
    with pytest.raises(openai.BadRequestError, match=r"more than 20 .* in all"):
        served.embed([[1] * WIDTH] * 3)


def test_vectors_that_are_not_finite_fail_their_request_alone(served):
    with pytest.raises(openai.InternalServerError, match="not finite"):
        served.embed([[1], [POISON]])
    torch.testing.assert_close(served.embed([1])[0], served.expected([[1]]))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": ASK}),
        ("/v1/completions", {"prompt": "Hi " * 99}),
        ("/v1/responses", {"input": "Hi", "stream": True}),
        ("/v1/messages", {"messages": ASK, "max_tokens": 9}),
    ],
)
def test_an_embedding_model_generates_nothing(served, path, body):
    response = served.http.post(path, json=body)
    assert response.status_code == 400
    assert "This is an embedding model" in response.json()["error"]["message"]


def test_nor_does_it_chat_in_the_terminal(served):
    with pytest.raises(InputError, match="This is an embedding model"):
        require_chat(served.session.plan)
    with pytest.raises(InputError, match="This is an embedding model"):
        OwnLaunch(served.session).answer(ASK, {}, print)


def test_a_chat_model_gives_no_embeddings(model):
    with pytest.raises(openai.BadRequestError, match="gives no embeddings"):
        model.gpt.embeddings.create(model="main", input="Hi")


def test_open_requests_are_work_fill_the_queue_and_end_when_their_clients_leave(served):
    client = served.session.engine_client
    eventually(lambda: not client.working)
    client._rank0.signal_group(signal.SIGSTOP)
    try:
        with connect(served.http) as first, connect(served.http) as second:
            for connection in (first, second):
                connection.sendall(raw_post("/v1/embeddings", {"input": [[1, 2, 3]] * 2000}))
            eventually(lambda: client.open_requests == 2)
            assert client.working
            assert served.http.post("/v1/embeddings", json={"input": "a"}).status_code == 429
        eventually(lambda: not client.working)
    finally:
        client._rank0.signal_group(signal.SIGCONT)
    left = next(event for event in iter(lambda: served.ended.get(timeout=60), None) if event.status == 499)
    assert (left.route, left.prompt_tokens, left.finish_reason) == ("POST /v1/embeddings", 6000, "cancelled")
    torch.testing.assert_close(served.embed([1])[0], served.expected([[1]]))


def test_the_metrics_count_its_tokens(served):
    def counted():
        lines = served.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith("vllm:prompt_tokens_total"))

    before = counted()
    served.embed([[1, 2], [3]])
    eventually(lambda: counted() == before + 3)
