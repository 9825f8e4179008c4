import pytest

from tests.service.server import serving


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    limits = {"max_seq_length": 300, "max_tokens_per_pass": 20, "max_runs": 9, "max_samplers": 16}
    with serving(tiny_model, tmp_path_factory.mktemp("served"), **limits) as started:
        yield started


@pytest.fixture
def client(server):
    with server.client() as service:
        yield service


@pytest.fixture
def run(client, server):
    return client.create_lora_training_client(server.model, rank=4, seed=0).result()
