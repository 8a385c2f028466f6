import pytest

from tests.review.conftest import command  # noqa: F401
from tests.support import stand_in
from tests.support.host_modules import build_module


@pytest.fixture(scope="session")
def image():
    pytest.importorskip("tvm_ffi")
    return build_module()


@pytest.fixture
def gpu():
    with stand_in.machine("sm_90") as machine:
        yield machine
