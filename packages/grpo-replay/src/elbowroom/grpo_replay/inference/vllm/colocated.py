"""vLLM in the trainer's own process, on the trainer's device."""

import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ...config.settings import ColocationSettings
from ...errors import InputError, ServerError
from ...model.architecture import adapter_config
from ...model.loading.base_edits import init_edits_base
from ...model.policy import Policy
from ...types import Completion
from ..turns import POLL
from .adapter import (
    SharedFolder,
    adapter_obstacle,
    adapter_tensors,
    are_equal,
    expert_factors,
    largest_rank,
    write_adapter,
)
from .backend import Backend, Choice, Parameters, checked_completions, no_way_to_send
from .whole_weights import WholeWeights, whole_weights_obstacle

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's `max_lora_rank` is one of these.


def check_is_installed() -> None:
    if find_spec("vllm") is None:
        raise InputError(
            "This run would start vLLM in the trainer's process, and vLLM is not installed. Install it, or set "
            "`vllm_mode='server'` for a server, or set `use_vllm=False` for the trainer's own engine."
        )


class ColocatedBackend(Backend):
    """Gives vLLM plain LoRA as an adapter, as adding a small change to bf16 weights would round much of it away.

    Any other policy goes as whole weights. Each rank has a vLLM of its own, which lasts as long as the trainer.
    """

    def __init__(self, policy: Policy, settings: ColocationSettings) -> None:
        self._policy, self._sleeps, model = policy, settings.vllm_enable_sleep_mode, policy.model
        self.model_name, dtype = model.name_or_path, policy.hardware.mixed_dtype or model.dtype
        if not self.model_name:
            raise InputError("vLLM loads the model by its name, and this one has none. Save it, and pass its folder.")
        not_as_adapter, not_whole = adapter_obstacle(model), whole_weights_obstacle(policy)
        if not_as_adapter and not_whole:
            raise no_way_to_send(not_as_adapter, not_whole)
        is_whole = not not_whole and (not_as_adapter or expert_factors(model) or init_edits_base(adapter_config(model)))
        self._weights = WholeWeights(policy, dtype) if is_whole else None
        self._folder, self._numbers = SharedFolder(settings.vllm), count(1)
        self._adapter: Any = None  # This is vLLM's `LoRARequest` for the present version.
        self._tensors: dict[str, Tensor] = {}
        self._running: dict[str, tuple[Future[list[Completion]], Parameters]] = {}
        self.takes_adapter, self._is_asleep = not is_whole, False
        with _keeping_torch_settings():
            self._llm = _start(policy, settings, dtype, self.takes_adapter)
            self._threads = torch.get_num_threads()  # vLLM has compiled its graphs for this many.
        self.context = self._llm.llm_engine.model_config.max_model_len

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with _keeping_torch_settings():
                _use_threads(self._threads)
                self._wake_with_present_weights()
                yield
        finally:
            self._llm.llm_engine.abort_request(list(self._running))
            self._running.clear()
            if self._sleeps and not self._is_asleep:
                # Level 1 keeps the base weights on the host. Level 2 drops them, as the trainer has them all.
                self._llm.sleep(level=1 if self._weights is None else 2)
                self._is_asleep = True
                if self._weights is not None:
                    self._weights.forget()

    def submit(self, prompt: Sequence[int], parameters: Parameters) -> Future[list[Completion]]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        name, future = str(next(self._numbers)), Future[list[Completion]]()
        sampling = SamplingParams(**parameters, output_kind=RequestOutputKind.FINAL_ONLY)
        tokens = {"type": "token", "prompt_token_ids": list(prompt)}
        self._llm.llm_engine.add_request(name, tokens, sampling, lora_request=self._adapter)
        self._running[name] = future, parameters
        return future

    def wait(self, futures: Collection[Future[Any]]) -> None:
        if not self._running:  # Only tools are left.
            wait(futures, POLL, FIRST_COMPLETED)
            return
        for output in (output for output in self._llm.llm_engine.step() if output.finished):
            future, parameters = self._running.pop(output.request_id)
            choices = [_choice(made) for made in sorted(output.outputs, key=lambda made: made.index)]
            try:
                future.set_result(checked_completions(choices, parameters, self._policy.head.out_features))
            except ValueError as error:
                raise ServerError(f"vLLM's result cannot be used, as {error}.") from None

    def interrupt(self) -> None:
        """Colocated rollouts are never on another thread."""

    def close(self) -> None:
        if self._weights is not None:
            self._weights.forget()
        self._drop_adapter()
        self._folder.close()

    def _wake_with_present_weights(self) -> None:
        """Wake the weights before the KV cache, which leaves room for the tensors on their way in."""
        was_asleep, self._is_asleep = self._is_asleep, False
        if was_asleep:
            torch.cuda.empty_cache()  # What the update has left in PyTorch's cache is what vLLM needs back.
            self._llm.wake_up(tags=["weights"])
        if self._weights is None:
            self._sync_adapter()
        elif self._weights.have_changed():
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(self._weights)})
            if not self._llm.reset_prefix_cache():
                raise ServerError("vLLM could not empty its prefix cache after it took new weights.")
        if was_asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])

    def _sync_adapter(self) -> None:
        from vllm.lora.request import LoRARequest

        model = self._policy.model
        if are_equal(tensors := adapter_tensors(model), self._tensors):
            return
        self._drop_adapter()
        path = self._folder.path / (name := self._folder.new_name())
        write_adapter(path, model, tensors)
        is_stacked = bool(expert_factors(model))
        self._adapter = LoRARequest(name, next(self._numbers), str(path), is_3d_lora_weight=is_stacked)
        try:
            self._llm.llm_engine.add_lora(self._adapter)
        except (ValueError, RuntimeError) as error:
            raise ServerError(f"vLLM could not load the adapter: {error}") from error
        self._tensors = tensors

    def _drop_adapter(self) -> None:
        """Delete the present version's files. vLLM has room for one adapter, and evicts it when the next comes."""
        if self._adapter is not None:
            self._folder.remove(self._adapter.lora_name)
        self._adapter, self._tensors = None, {}


@contextmanager
def _keeping_torch_settings() -> Iterator[None]:
    """As it starts, vLLM turns TF32 off and sets the whole process to one thread."""
    threads, precision = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    try:
        yield
    finally:
        _use_threads(threads)
        torch.backends.cuda.matmul.fp32_precision = precision


def _use_threads(threads: int) -> None:
    if torch.get_num_threads() != threads:  # On a CPU, vLLM warns of each call.
        torch.set_num_threads(threads)


def _choice(made: Any) -> Choice:
    logps = [by_token[token].logprob for token, by_token in zip(made.token_ids, made.logprobs, strict=True)]
    return Choice(made.token_ids, logps, made.finish_reason)


def _start(policy: Policy, settings: ColocationSettings, dtype: torch.dtype, with_lora: bool) -> Any:
    """Make vLLM's `LLM`, with its engine and its worker in this process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # vLLM has no argument for this.
    from vllm import LLM

    ranks, loading = policy.hardware.ranks, settings.loading
    options = {
        "model": policy.model.name_or_path,
        "revision": (loading.model_init_kwargs or {}).get("revision"),
        "trust_remote_code": loading.trust_remote_code,
        "dtype": str(dtype).removeprefix("torch."),
        "seed": settings.seed + ranks.index,  # vLLM seeds the process's generators, which dropout uses.
        "gpu_memory_utilization": settings.vllm_gpu_memory_utilization,
        "max_model_len": settings.vllm_max_model_length,
        "enable_sleep_mode": settings.vllm_enable_sleep_mode,
        "model_impl": settings.vllm_model_impl,
        "distributed_executor_backend": "external_launcher" if ranks.count > 1 else "uni",
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
    }
    if with_lora:
        rank = largest_rank(policy.model)
        options |= {"enable_lora": True, "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), rank)}
        options |= {"enable_mixed_moe_lora_format": True} if expert_factors(policy.model) else {}
    torch.cuda.empty_cache()
    try:
        return LLM(**options | (settings.vllm_engine_kwargs or {}))
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        message = f"vLLM could not start: {str(error).rstrip('.')}."
        if "memory" in message.lower():
            message += " Change `vllm_gpu_memory_utilization`, or lower `vllm_max_model_length`."
        raise InputError(message) from error
