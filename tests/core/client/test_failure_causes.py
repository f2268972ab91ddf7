"""A file that cannot be opened is blamed only if others can."""

import errno
import os
from unittest.mock import Mock

import pytest

from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.client.restarts import as_failure
from tplocal.core.errors import InputError


@pytest.mark.parametrize(("number", "blames_the_limit"), [(errno.EMFILE, True), (errno.EACCES, False)])
def test_an_unreadable_checkpoint(tiny, number, blames_the_limit):
    folder = str(tiny())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pathlib.Path.open", Mock(side_effect=OSError(number, os.strerror(number))))
        with pytest.raises(InputError) as refusal:
            resolve(folder)
    assert ("ulimit -n" in as_failure(refusal.value).remedy) == blames_the_limit
