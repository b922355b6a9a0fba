"""Uploads, against a stand-in for the Hub on loopback."""

import json
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load

from elbowroom.grpo_replay import InputError
from elbowroom.grpo_replay.cli.main import main

TOKEN = "hf_of_a_test"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"] or 0)), self.server
        status, reply = 200, {}
        if self.path.endswith("validate-yaml"):
            pass
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, reply = 401, {"error": "Invalid credentials"}
        elif self.path.endswith("repos/create"):
            server.made.append(asked := json.loads(body))
            reply = {"url": f"{server.url}/{asked['organization'] or 'me'}/{asked['name']}"}
        elif "/preupload/" in self.path:
            reply = {
                "files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            }
        elif "/commit/" in self.path and server.refuses_commits:
            status, reply = 403, {"error": "Storage is full"}
        elif "/commit/" in self.path:
            _, *files = (json.loads(line)["value"] for line in body.splitlines())
            server.commits.append((self.path, {file["path"]: b64decode(file["content"]) for file in files}))
            reply = {"commitUrl": f"{server.url}/me/run/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(status)
        self.send_header("Content-Length", len(text := json.dumps(reply).encode()))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.made, server.commits = f"http://127.0.0.1:{server.server_port}", [], []
        server.refuses_commits = False
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_model_and_its_card_go_up_and_the_data_and_the_token_do_not(make_trainer, hub, lora, tmp_path):
    options = {"hub_token": TOKEN, "hub_model_id": "team/mine", "hub_private_repo": True, "hub_revision": "v2"}
    for _ in range(2):  # The first run's files are set aside.
        trainer = make_trainer(peft_config=lora, log_completions=True, save_strategy="epoch", **options)
        trainer.train()
    assert not hub.made
    trainer.push_to_hub(dataset_name="some/data", tags=["mine"])
    ((path, files),) = hub.commits
    assert (path, trainer.hub_model_id) == ("/api/models/team/mine/commit/v2", "team/mine")
    assert hub.made[0].get("private") or hub.made[0]["visibility"] == "private"
    assert files["adapter_model.safetensors"] == (tmp_path / "run/adapter_model.safetensors").read_bytes()
    assert b"some/data" in files["README.md"]
    assert {name for name in files if name.endswith((".jsonl", ".html")) or "/" in name} == {"metrics.jsonl"}
    assert not any(TOKEN.encode() in content for content in [*files.values(), repr(trainer.args).encode()])


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [
        ("end", []),
        ("every_save", ["", ""]),
        ("checkpoint", ["", "last-checkpoint"] * 2),
        ("all_checkpoints", ["", "checkpoint-1", "", "checkpoint-2"]),
    ],
)
def test_each_strategy(make_trainer, hub, tmp_path, strategy, folders):
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "hub_always_push": True}
    (trainer := make_trainer(push_to_hub=True, hub_token=TOKEN, hub_strategy=strategy, **options)).train()
    assert [next(iter(files)).rpartition("/")[0] for _, files in hub.commits] == folders
    for folder, (_, files) in zip(folders, hub.commits, strict=True):
        assert any(name.endswith("training_state.pt") for name in files) == bool(folder)
    trainer.save_model(tmp_path / "elsewhere")
    assert load(hub.commits[-1][1]["model.safetensors"])["lm_head.weight"].equal(trainer.model.lm_head.weight)
    assert not list((tmp_path / "run").glob(".saving-*"))


def test_a_bad_token_is_refused_before_the_model_loads(make_trainer, hub):
    with pytest.raises(InputError, match="hf auth login"):
        make_trainer("./absent", push_to_hub=True, hub_token="wrong")


def test_a_failed_upload_does_not_end_the_run(make_trainer, hub, caplog):
    hub.refuses_commits = True
    assert make_trainer(push_to_hub=True, hub_token=TOKEN, save_strategy="steps", save_steps=1).train().global_step == 2
    assert "checkpoint-1 could not be uploaded to me/run" in caplog.text


def test_the_command_line_uploads(model_folder, hub, tmp_path):
    (data := tmp_path / "rows.csv").write_text("prompt,answer\na,1\n")
    flags = f"--model {model_folder} --dataset {data} --reward exact_match --output-dir {tmp_path / 'out'} --use-cpu"
    flags += f" --max-steps 1 --max-completion-length 2 --push-to-hub --hub-token {TOKEN} --hub-strategy end"
    assert main(["train", *flags.split()]) == 0
    assert {"model.safetensors", "README.md"} <= hub.commits[0][1].keys()
