import pytest

from jragged import _fuse


@pytest.fixture(autouse=True)
def _needs_loops():
    if not _fuse.is_available():
        pytest.skip("fusing needs the native kernels and llvmlite")
