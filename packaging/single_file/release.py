"""Which release the executable holds. The build writes the real values over these."""

VERSION = DIGEST = WHEEL = PIP_WHEEL = ""
