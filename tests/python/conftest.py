import pytest

from hanzo_engine import Runner
from support import MODEL, STRICT_TEMPLATE, VISION_MODEL, Server, write_tiny


@pytest.fixture(scope="session")
def server():
    """One server for the tests that need no options of their own."""
    with Server.of_model("--ui", "--isq=8") as server:
        yield server


@pytest.fixture(scope="session")
def vision_server():
    with Server("serve", VISION_MODEL, "--port=0", "--ui", "--isq=8", "--max-edge=512") as server:
        yield server


@pytest.fixture(scope="session")
def strict_server():
    flags = ["--isq=8", "--chat-template", STRICT_TEMPLATE, "--context-length=256", "--api-key=secret"]
    with Server.of_model(*flags, key="secret") as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="session")
def runner():
    with Runner(MODEL, in_situ_quant=8) as runner:
        yield runner


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folders of tiny models that hear, speak and draw."""
    names = {"voxtral": "hearing", "parakeet_tdt": "speech", "dia": "speech", "dac": "speech", "schnell": "drawing"}
    return {name: write_tiny(tmp_path_factory.mktemp(name), f"{group}/{name}") for name, group in names.items()}
