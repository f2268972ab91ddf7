"""Launch a model and serve its API until stopped."""

import time

from tplocal.app.console import console_session, say
from tplocal.app.server.server import ApiServer
from tplocal.core.errors import RankError
from tplocal.core.settings import Settings

# Long enough for a health check to see the 503 before the port closes.
_LINGER_SECONDS = 1.0


def run_headless(settings: Settings) -> None:
    # The port is taken first, so that a clash shows before minutes of loading and not after.
    with ApiServer(settings) as server, console_session(settings, rank_logs=True) as session:
        server.session = session
        session.wait_until_ready()
        say(f"Serving {settings.model} at {server.url}/v1")
        try:
            session.wait_until_ended()
        except RankError:
            time.sleep(_LINGER_SECONDS)
            raise
