"""The executable's entry point. Any Python 3 can read this file, so that an old one gets a clear answer."""

import os
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    import shutil

    for minor in range(11, 20):
        newer = shutil.which("python3." + str(minor))
        if newer:
            os.execv(newer, [newer, *sys.argv])
    sys.exit("tplocal needs Python 3.11 or newer. On Ubuntu 22.04: sudo apt install python3.11")

from start import main

main()
