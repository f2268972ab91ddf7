"""The API in front of a session, and clients for it."""

import json
from contextlib import contextmanager

import httpx

from tplocal.app.server.server import ApiServer
from tplocal.core.settings import Settings


@contextmanager
def serving(session, **settings):
    with (
        ApiServer(Settings(port=0, **settings)) as server,
        httpx.Client(base_url=server.url, timeout=200, trust_env=False) as client,
    ):
        if session:
            server.serve(session)
        yield client


def events(client, path, body):
    lines = client.post(path, json=body | {"stream": True}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
