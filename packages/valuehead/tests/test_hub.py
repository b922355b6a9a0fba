"""`push_to_hub`, and loading by name, against a stand-in for the hub on this machine."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch

CLIENT = """
import sys, torch
from elbowroom.valuehead import AutoModelForCausalLMWithValueHead as Model
model = Model.from_pretrained(sys.argv[1])
model.push_to_hub("me/critic", use_auth_token="first")
model.v_head.summary.bias.data += 1
model.push_to_hub("me/critic", token="second", max_shard_size="10KB")
torch.save(Model.from_pretrained("me/critic", revision="main").state_dict(), sys.argv[1] + "/back.pt")
"""


class Hub(BaseHTTPRequestHandler):
    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers |= {"Content_Length": len(data), "ETag": hashlib.sha1(data).hexdigest(), "X_Repo_Commit": self.commit}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    @property
    def commit(self):
        return f"{len(self.server.commits):040}"

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        if "/resolve/" in path and (name := path.split("/", 5)[5]) in files:
            return self.reply(files[name])
        if path.startswith("/api/") and "/tree/" in path:
            return self.reply(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
            )
        if path.startswith("/api/models/me/critic"):
            return self.reply(
                {"id": "me/critic", "sha": self.commit, "siblings": [{"rfilename": name} for name in files]}
            )
        return self.reply({}, 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/me/critic"
        if "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [file | regular for file in json.loads(body)["files"]]})
        if "/commit/" not in self.path:
            return self.reply({"url": url})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        self.server.commits.append((self.headers["Authorization"], set(self.server.files)))
        return self.reply({"commitUrl": f"{url}/commit/{self.commit}", "commitOid": self.commit})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.commits = {}, []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_the_head_goes_up_with_the_backbone_and_comes_back(llama, same, hub, tmp_path):
    (model := llama.model()).save_pretrained(tmp_path)
    # In a process of its own, as the hub's client reads its address when it is imported.
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    settings |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    subprocess.run([sys.executable, "-c", CLIENT, tmp_path], env=others | settings, check=True, timeout=120)
    (first_token, first), (second_token, second) = hub.commits
    assert (first_token, second_token) == ("Bearer first", "Bearer second")
    assert first == {"config.json", "generation_config.json", "model.safetensors", "value_head.safetensors"}
    assert first - second == {"model.safetensors"}
    model.v_head.summary.bias.data += 1
    same(torch.load(tmp_path / "back.pt"), model.state_dict())
