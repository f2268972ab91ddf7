"""Where the API may listen."""

import ipaddress
import socket
from typing import Any

from tplocal.core.errors import InputError
from tplocal.core.settings import Settings


def listening_address(settings: Settings) -> tuple[socket.AddressFamily, Any, bool]:
    """Its family, the address, and whether that is on loopback."""
    try:
        # IPv4 first: for `localhost`, most clients try 127.0.0.1.
        found = socket.getaddrinfo(settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(settings, error) from None
    family, _, _, _, address = min(found)
    loopback = ipaddress.ip_address(address[0]).is_loopback
    if not (loopback or settings.api_key or settings.no_api_key):
        raise InputError(
            f"On {settings.host}, anyone who can reach this machine could use the model.",
            "Set a key with --api-key or TPLOCAL_API_KEY, or accept that with --no-api-key.",
        )
    return family, address, loopback


def cannot_listen(settings: Settings, error: Exception) -> InputError:
    return InputError(f"The API cannot listen on {settings.host}:{settings.port}: {error}.", "Check --host and --port.")
