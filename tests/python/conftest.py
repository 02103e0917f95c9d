import pytest

from support import Server


@pytest.fixture(scope="session")
def server():
    """One server for the tests that need no options of their own."""
    with Server.of_model("--ui", "--isq=8") as server:
        yield server


@pytest.fixture
def client(server):
    return server.client
