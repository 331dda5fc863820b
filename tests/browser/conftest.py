import functools

import pytest
import pytest_asyncio

from tests.support.audio import silence
from tests.support.chromium import launched, new_page
from tests.support.demo import wav


@pytest.fixture
def quiet(tmp_path):
    return wav(tmp_path / "quiet.wav", silence(0.1))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab():
    """Opens pages in one Chromium, which refuses the microphone. Its tests must share the module's event loop."""
    async with launched(flags=["--host-resolver-rules=MAP duplex.test 127.0.0.1"]) as browser:
        yield functools.partial(new_page, browser)
