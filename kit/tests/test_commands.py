"""What a command says when a model can't be loaded."""

import http.server
import threading

import pytest
from huggingface_hub import HfApi, constants
from transformers import AutoConfig

from trainboost import ConfigurationError
from trainboost_kit.models.load_errors import explaining_load


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_HEAD(self):
        self.do_GET()


def test_a_gated_repository_is_named_with_its_page(monkeypatch, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", hub)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: HfApi(endpoint=hub), raising=False)
        with pytest.raises(ConfigurationError) as caught, explaining_load("org/gated"):
            AutoConfig.from_pretrained("org/gated", cache_dir=tmp_path, token=False)
        server.shutdown()
    assert f"Ask for access at {hub}/org/gated and then log in, with `hf auth login`" in str(caught.value)
    assert "takes a hub name" not in str(caught.value)
