"""Who may call the API: holders of the key, and no web page that the user happens to have open."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tplocal.app.server.http import HttpError
from tplocal.app.server.openai import error_response


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, own_host: str | None) -> None:
        """`own_host` is given on loopback, where any other name in a request means DNS rebinding."""
        self._app = app
        self._api_key = api_key
        self._own_host = own_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HttpError | None:
        if self._api_key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            if path != "/health" and not hmac.compare_digest(offered.encode("latin-1"), self._api_key.encode()):
                return HttpError(401, "The API key is missing or wrong.", "invalid_api_key")
            return None
        if headers.get("origin", "").startswith(("http:", "https:", "null")):
            return HttpError(403, "Web pages may not call this API unless it has a key.", "forbidden_origin")
        if self._own_host and not self._is_own(headers.get("host", "localhost")):
            return HttpError(403, "Without a key, this API answers only to localhost.", "forbidden_host")
        return None

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._own_host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
