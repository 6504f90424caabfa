"""What `--push_to_hub` sends to a mock Hub on loopback, and where secrets don't go."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import transformers.trainer
import yaml

from trainboost_cli.credentials import without_secrets
from trainboost_cli.run import checkpoints

TOKEN, WORD = "hf_madeUpForThisTest", "CONFIDENTIAL"
PUSH = ["--push_to_hub", "--hub_token", TOKEN]
RESULT = {"README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "tokenizer.json"}
RESULT |= {"tokenizer_config.json", "generation_config.json", "trainboost_trained.json"}


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        status, answer = 200, {"url": f"{hub.address}/me/run"}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]}
        elif "/commit/" in self.path and not hub.is_down:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.commits.append({each["path"]: base64.b64decode(each["content"]) for each in files})
            hub.tokens.add(self.headers["Authorization"])
            answer = {"commitUrl": f"{hub.address}/me/run/commit/1", "commitOid": "1"}
        elif "/commit/" in self.path:
            status, answer = 403, {"error": "no write access"}
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.is_down = f"http://127.0.0.1:{server.server_port}", False
        server.commits, server.tokens = [], set()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(transformers.trainer, "hf_api", lambda: huggingface_hub.HfApi(server.address))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def holders(folder, text):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_an_upload_holds_the_result_and_nothing_else(cli, hub, model, data):
    Path("run").mkdir()
    Path("run", f"{WORD}.jsonl").write_text(data.read_text().replace("?", WORD))
    Path("run/README.md").write_text(WORD)
    flags = ["--model", model, "--data", f"run/{WORD}.jsonl", "--output", "run", "--use_peft", "--max_steps", 1]
    assert cli("train", *flags)[0] == 0
    assert Path("run/report.html") in holders("run", WORD)
    assert cli("train", *flags, "--resume_from_checkpoint", *PUSH)[0] == 0
    (sent,) = hub.commits
    assert (set(sent), hub.tokens) == (RESULT, {f"Bearer {TOKEN}"})
    assert not [name for name, content in sent.items() if WORD.encode() in content]
    assert sent["adapter_model.safetensors"] == Path("run/adapter_model.safetensors").read_bytes()
    assert not [*holders("run", TOKEN), *Path("run").glob(".*")]


def test_checkpoints_are_uploaded_as_asked_and_resume(train, hub):
    flags = ["--max_steps", 2, "--save_steps", 1]
    train("run", *flags, *PUSH, "--hub_strategy", "all_checkpoints", "--hub_always_push")
    assert {name for name in hub.commits[0] if "/" not in name} == RESULT - {"README.md"}
    for name, content in hub.commits[0].items():
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        Path("copy", name).write_bytes(content)
    assert train("again", *flags, "--resume_from_checkpoint", "copy/checkpoint-1")[0] == 0
    assert Path("again/adapter_model.safetensors").read_bytes() == hub.commits[-1]["adapter_model.safetensors"]


def test_a_rolling_checkpoint_stays_at_home_and_a_failed_upload_is_named(train, hub, monkeypatch):
    monkeypatch.setattr(checkpoints, "_ROLLING_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_SECONDS_PER_SAVED_SECOND", 0)
    hub.is_down = True
    status, out, error = train("run", "--max_steps", 2, *PUSH)
    assert (status, "upload of checkpoint" in out, "disk" in error) == (2, False, False)
    assert "The result is saved in run, but its upload to me/run failed" in error
    hub.is_down = False
    assert train("run", "--max_steps", 2, *PUSH, "--resume_from_checkpoint")[0] == 0
    assert [set(each) for each in hub.commits] == [RESULT]


def test_no_secret_reaches_a_file(cli, train, model):
    options = ["--model_init_kwargs", json.dumps({"token": TOKEN}), "--hub_token", TOKEN]
    assert train("run", "--max_steps", 1, *options)[0] == 0
    Path("job.yaml").write_text(yaml.safe_dump({"env": {"TRAINBOOST_TEST_TOKEN": TOKEN, "TRAINBOOST_TEST": "kept"}}))
    assert cli("plan", "--config", "job.yaml", "--model", model, "--use_peft", *options)[0] == 0
    assert holders(".", TOKEN) == [Path("job.yaml")]
    assert "kept" in Path("plan.yaml").read_text()


def test_secrets_are_found_at_any_depth_and_a_tokenizers_tokens_stay():
    kept = {"eos_token": "<end>", "PAD": "x", "max_new_tokens": 3, "add_tokens": ["<a>"]}
    given = {
        "init": json.dumps({"token": "a", "proxies": {"https": "http://me:pw@proxy:80"}}),
        "env": {"HF_TOKEN": "a", "WANDB_API_KEY": "b", "AWS_SECRET_ACCESS_KEY": "c", "PGPASSWORD": "d"},
        "url": "https://judge/x?api_key=a&page=2 https://judge/?key=a",
        "datasets": [{"path": "p", "headers": {"Authorization": "Bearer a"}, "use_auth_token": "a"}],
    }
    assert without_secrets(kept | given) == kept | {
        "init": json.dumps({"proxies": {"https": "http://proxy:80"}}),
        "env": {},
        "url": "https://judge/x?&page=2 https://judge/?",
        "datasets": [{"path": "p", "headers": {}}],
    }
