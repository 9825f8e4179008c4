"""The questions to a separate vLLM server, against a local stand-in that has its two routes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from conf_train import load_config
from grpokit import InputError
from grpokit.engines.vllm_server import require_server


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            routes = {"/health": ""}
            if mode := self.server.mode:
                routes["/server_info?config_format=json"] = {
                    "vllm_config": {"model_config": {"logprobs_mode": mode}, "lora_config": self.server.lora}
                }
            self.send_response(self.server.status if self.path in routes else 404)
            self.end_headers()
            self.wfile.write(json.dumps(routes.get(self.path, {"detail": "Not Found"})).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.address, server.mode, server.status = f"http://127.0.0.1:{server.server_port}", "processed_logprobs", 200
        server.lora = {"max_lora_rank": 16}
        yield server
        server.shutdown()


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_an_address_is_taken_as_people_write_it(server, ending):
    config = load_config(model_name="m", train_data_path="d", vllm_server_base_url=server.address + ending)
    assert config.vllm_server_base_url == server.address
    require_server(config.vllm_server_base_url, 0, 16)


@pytest.mark.parametrize(
    ("path", "changes", "cause"),
    [
        ("/api", {}, "status 404"),
        ("", {"status": 503}, "nothing answers"),
        ("", {"mode": None}, "does not show its settings"),
        ("", {"mode": "raw_logprobs"}, "ignore the temperature"),
        ("", {"lora": None}, "no room for this adapter"),
        ("", {"lora": {"max_lora_rank": 8}}, "no room for this adapter"),
    ],
)
def test_a_server_that_would_hang_or_mislead_is_refused_with_the_command(server, path, changes, cause):
    vars(server).update(changes)
    with pytest.raises(InputError, match=f"{cause}.*--logprobs-mode processed_logprobs --enable-lora"):
        require_server(server.address + path, 0, 16)
