"""Stand-ins for vLLM 0.32's server and its Python package. They really generate, with transformers and peft alone."""

import contextlib
import copy
import json
import queue
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper


def with_weights(base, tensors):
    """The model that transformers loads from a checkpoint of exactly these tensors."""
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        base.config.save_pretrained(folder)
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors}
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        model, report = type(base).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        return copy.deepcopy(model)


def with_adapter(base, path, ignored=None):
    """Like vLLM, it says nothing of the modules that it ignores: those with `ignored` in their names."""
    with torch.random.fork_rng(devices=[]):  # the trainer is in this process too
        model = peft.PeftModel.from_pretrained(copy.deepcopy(base), path, torch_device="cpu")
    for name, weight in model.named_parameters():
        if ignored is not None and ignored in name and "lora_B" in name:
            weight.data.zero_()
    return model


@torch.no_grad()
def sample(model, tokenizer, body, index, is_raw=False):
    """One completion's tokens, their log-probabilities, and why it ended."""
    rng, ids, logps = torch.Generator().manual_seed(body["seed"] + index), [], []
    reason = "length"
    while len(ids) < body["max_tokens"] and reason == "length":
        raw = model(torch.tensor([body["prompt"] + ids])).logits[:, -1]
        scores = TopKLogitsWarper(body["top_k"] or raw.shape[1])(None, raw / body["temperature"])
        scores = TopPLogitsWarper(body["top_p"])(None, scores)
        ids.append(torch.multinomial(scores.softmax(-1), 1, generator=rng).item())
        logps.append((raw if is_raw else scores).log_softmax(-1)[0, ids[-1]].item())
        if ids[-1] in body["stop_token_ids"] or any(string in tokenizer.decode(ids) for string in body.get("stop", ())):
            reason = "stop"
    return ids, logps, reason


class StandIn:
    """`faults` are taken in turn by the requests to their path: a status, a delay, "drop", "lose" or "forget".
    A `barrier` makes the requests for groups of five wait for each other.

    With `is_for_trl` it is the server of `trl vllm-serve`, which takes whole weights and no adapter.
    """

    def __init__(self, folder, key=None, is_for_trl=False):
        self.base, self.folder, self.key = AutoModelForCausalLM.from_pretrained(folder), str(folder), key
        self.faults, self.requests, self.is_raw, self.takes_adapters = {}, [], False, not is_for_trl
        self.is_for_trl, self.ignored, self.broadcast = is_for_trl, None, queue.SimpleQueue()
        self.port, self.barrier = 0, None
        self._lock, self._tokenizer = threading.Lock(), AutoTokenizer.from_pretrained(folder)
        self.start()

    def start(self):
        self.adapters, self.version, self.model, self._loaded = {}, "default", self.base, self.base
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
        if path == "/v1/completions" and (model := (self.adapters | {"base": self.model}).get(body["model"])):
            choices = [self._choice(model, body, index) for index in range(body["n"])]
            return 200, {"model": body["model"], "choices": choices[::-1]}
        if self.is_for_trl and not path.startswith("/v1"):
            return 200, self._answer_trainer(path, body)
        if path == "/v1/load_lora_adapter" and self.takes_adapters:
            if body["lora_name"] in self.adapters:
                return 400, {"error": {"message": "already loaded"}}
            self.adapters[body["lora_name"]] = with_adapter(self.base, body["lora_path"], self.ignored)
            return 200, "Success"
        if path == "/v1/unload_lora_adapter" and self.adapters.pop(body["lora_name"], None) is not None:
            return 200, "Success"
        return 404, {"error": {"message": "Not Found"}}

    def _answer_trainer(self, path, body):
        if path == "/server_info?config_format=json":
            config = {"model_config": {"dtype": "torch.float32"}, "weight_transfer_config": {"backend": "nccl"}}
            return {"vllm_config": config | {"lora_config": None}, "vllm_env": {}}
        if path == "/collective_rpc":
            files = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
            self._loaded = with_weights(self.base, (pair for file in files for pair in load_file(file).items()))
        if path == "/update_weights":
            info = body["update_info"]
            tensors = [self.broadcast.get(timeout=20) for _ in info["names"]]
            assert [[list(t.shape), str(t.dtype)] for t in tensors] == info["layouts"]
            self._loaded = with_weights(self.base, zip(info["names"], tensors, strict=True))
        for name, weight in self.model.named_parameters():
            if self.ignored is not None and self.ignored in name:
                self._loaded.get_parameter(name).data.copy_(weight)
        if path == "/reset_prefix_cache":  # Until then, the cache would answer for the old weights.
            self.model = self._loaded
        if path == "/update_weight_version":
            self.version = body["new_version"]
        return {"success": True, "weight_version": self.version, "world_size": 1}

    def _choice(self, model, body, index):
        ids, logps, reason = sample(model, self._tokenizer, body, index, self.is_raw)
        return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logps}, "finish_reason": reason}

    def serve(self, path, body, authorization):
        self.requests.append((path, body))
        if self.key and path != "/health" and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        fault = self.faults[path].pop(0) if self.faults.get(path) else None
        if isinstance(fault, int) or fault == "drop":
            return None if fault == "drop" else (fault, "injected")
        if self.barrier and path == "/v1/completions" and body["n"] == 5:
            self.barrier.wait(timeout=20)
        time.sleep(fault if isinstance(fault, float) else 0)
        with self._lock:
            if fault == "forget":  # a restart between the sync and this request
                self.adapters, self.version, self.model = {}, "default", self.base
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


class LLM:
    """`vllm.LLM`, which is its own `llm_engine`. Sleep loses what it really loses."""

    def __init__(self, model, **options):
        self.model, self._tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
        self.options, self.llm_engine, self.model_config = options, self, types.SimpleNamespace(max_model_len=128)
        self.asleep, self.levels, self.waiting, self._adapter, self._loaded = set(), [], {}, {}, self.model

    def sleep(self, level):
        assert self.options["enable_sleep_mode"]
        assert not self.asleep
        self.asleep, self.levels = {"weights", "kv_cache"}, [*self.levels, level]
        if level == 2:
            for weight in self.model.parameters():
                weight.data.zero_()

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs):
        assert (method, "weights" in self.asleep) == ("reload_weights", False)
        self._loaded = with_weights(self.model, kwargs["weights_iterator"])

    def reset_prefix_cache(self):
        self.model = self._loaded
        return True

    def add_lora(self, request):
        assert self.options["enable_lora"]
        assert "weights" not in self.asleep
        self._adapter = {request.lora_int_id: with_adapter(self.model, request.lora_path)}

    def add_request(self, name, prompt, parameters, lora_request):
        model = self._adapter[lora_request.lora_int_id] if lora_request else self.model
        self.waiting[name] = model, parameters | {"prompt": prompt["prompt_token_ids"]}

    def abort_request(self, names):
        for name in names:
            del self.waiting[name]

    def step(self):
        assert not self.asleep
        name, (model, body) = self.waiting.popitem()
        outputs = []
        for index in range(body["n"]):
            ids, logps, reason = sample(model, self._tokenizer, body, index)
            logprobs = [{token: types.SimpleNamespace(logprob=logp)} for token, logp in zip(ids, logps, strict=True)]
            outputs.append(types.SimpleNamespace(index=index, token_ids=ids, logprobs=logprobs, finish_reason=reason))
        return [types.SimpleNamespace(request_id=name, finished=True, outputs=outputs[::-1])]


def package(server=None):
    """The modules of `vllm` by name, for `sys.modules`. Its NCCL is the queue of `server`."""

    class Transfer(types.SimpleNamespace):
        @classmethod
        def trainer_init(cls, info, *, client, source):
            client.init_weight_transfer_engine(info)
            return cls(client=client, source=source)

        def send_weights(self):
            described = self.source.metadata()
            info = {"names": [m[0] for m in described], "layouts": [[m[2], str(m[1])] for m in described]}
            self.client.start_weight_update()
            with ThreadPoolExecutor() as pool:
                received = pool.submit(self.client.update_weights, info)
                for _, tensor in self.source:
                    assert tensor.is_cuda
                    server.broadcast.put(tensor.cpu())
                received.result()
            self.client.finish_weight_update()

    def lora_request(name, number, path, is_3d_lora_weight):
        return types.SimpleNamespace(lora_name=name, lora_int_id=number, lora_path=path)

    def init_info(master_address, master_port, world_size, packed, *, rank):
        return {"master_address": master_address, "master_port": master_port, "world_size": world_size}

    members = {
        "vllm": {"LLM": LLM, "SamplingParams": dict},
        "vllm.sampling_params": {"RequestOutputKind": types.SimpleNamespace(FINAL_ONLY=2)},
        "vllm.lora.request": {"LoRARequest": lora_request},
        "vllm.utils.network_utils": {"get_ip": lambda: "127.0.0.1"},
        "vllm.distributed.weight_transfer.base": {"ParamMeta": lambda *fields: fields},
        "vllm.distributed.weight_transfer.nccl_engine": {
            "NCCLTrainerInitInfo": init_info,
            "NCCLTrainerWeightTransferEngine": Transfer,
        },
    }
    modules = {name: types.ModuleType(name) for name in members}
    for name, module in modules.items():
        vars(module).update(members[name], __spec__=ModuleSpec(name, None))
    return modules
