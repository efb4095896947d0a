import pytest

from bench import stand_in


@pytest.fixture(scope="session")
def driver():
    return stand_in.install()
