"""A server that speaks vLLM's protocol and really generates, with transformers and peft alone."""

import contextlib
import copy
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper


class StandIn:
    """`faults` are taken in turn by the requests to their path: a status, a delay, "drop", "lose" or "forget"."""

    def __init__(self, folder, key=None):
        self.base, self.folder, self.key = AutoModelForCausalLM.from_pretrained(folder), str(folder), key
        self.faults, self.requests, self.is_raw, self.takes_adapters = {}, [], False, True
        self.most_at_once = self._at_once = self.port = 0
        self._lock, self._tokenizer = threading.Lock(), AutoTokenizer.from_pretrained(folder)
        self.start()

    def start(self):
        self.adapters = {}
        handler = type("Handler", (_Handler,), {"stand_in": self})
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), handler)
        self.port, self.url = self._server.server_port, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, body):
        if path == "/health":
            return 200, ""
        if path == "/v1/models":
            base = {"id": "base", "root": self.folder, "parent": None, "max_model_len": 64}
            return 200, {"data": [base, *({"id": name, "parent": "base"} for name in list(self.adapters))]}
        if path == "/v1/completions" and body["model"] in self.adapters:
            choices = [self._choice(self.adapters[body["model"]], body, index) for index in range(body["n"])]
            return 200, {"model": body["model"], "choices": choices[::-1]}
        if path == "/v1/load_lora_adapter" and self.takes_adapters:
            if body["lora_name"] in self.adapters:
                return 400, {"error": {"message": "already loaded"}}
            with torch.random.fork_rng(devices=[]):  # the trainer is in this process too
                self.adapters[body["lora_name"]] = peft.PeftModel.from_pretrained(
                    copy.deepcopy(self.base), body["lora_path"]
                )
            return 200, "Success"
        if path == "/v1/unload_lora_adapter" and self.adapters.pop(body["lora_name"], None) is not None:
            return 200, "Success"
        return 404, {"error": {"message": "Not Found"}}

    @torch.no_grad()
    def _choice(self, model, body, index):
        rng, ids, logps = torch.Generator().manual_seed(body["seed"] + index), [], []
        reason = "length"
        while len(ids) < body["max_tokens"] and reason == "length":
            raw = model(torch.tensor([body["prompt"] + ids])).logits[:, -1]
            scores = TopKLogitsWarper(body["top_k"] or raw.shape[1])(None, raw / body["temperature"])
            scores = TopPLogitsWarper(body["top_p"])(None, scores)
            ids.append(torch.multinomial(scores.softmax(-1), 1, generator=rng).item())
            logps.append((raw if self.is_raw else scores).log_softmax(-1)[0, ids[-1]].item())
            if ids[-1] in body["stop_token_ids"] or any(
                string in self._tokenizer.decode(ids) for string in body.get("stop", ())
            ):
                reason = "stop"
        return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logps}, "finish_reason": reason}

    def serve(self, path, body, authorization):
        self.requests.append((path, body))
        if self.key and path != "/health" and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        fault = self.faults[path].pop(0) if self.faults.get(path) else None
        if isinstance(fault, int) or fault == "drop":
            return None if fault == "drop" else (fault, "injected")
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        time.sleep(fault if isinstance(fault, float) else 0)
        self._at_once -= 1
        with self._lock:
            if fault == "forget":  # a restart between the sync and this request
                self.adapters.clear()
            reply = self.answer(path, body)
        return None if fault == "lose" else reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        if reply := self.stand_in.serve(self.path, body, self.headers["Authorization"]):
            with contextlib.suppress(OSError):  # the client has given up
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write((reply[1] if isinstance(reply[1], str) else json.dumps(reply[1])).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
