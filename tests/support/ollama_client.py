"""Ollama's official client, for a test's own server."""

import ollama


def ollama_client(http, **options):
    return ollama.Client(host=str(http.base_url), timeout=200, trust_env=False, **options)
