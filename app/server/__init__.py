"""The HTTP API: thin dialects over the session's requests."""
