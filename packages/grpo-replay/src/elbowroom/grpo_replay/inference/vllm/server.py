"""A stock vLLM server as the engine's backend."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...config.settings import VllmSettings
from ...errors import ServerError
from ...model.architecture import adapter_config
from ...model.loading.base_edits import init_edits_base
from ...model.policy import Policy
from ...types import Completion
from ..turns import POLL
from .adapter import SharedFolder, adapter_obstacle
from .backend import Backend, Choice, Parameters, checked_completions, no_way_to_send
from .client import Client, is_transient, served_models
from .served_adapter import ServedAdapter
from .served_weights import ServedWeights
from .whole_weights import whole_weights_obstacle

_OTHER_WAYS = (
    "Start one, or set `vllm_mode='colocate'` to run vLLM in this process, or set `use_vllm=False` for the trainer's "
    "own engine."
)


class ServerBackend(Backend):
    """Sends the policy as an adapter if the server can load one, and otherwise as whole weights.

    `samples_apart` tells whether ranks sample at times of their own, as with async rollouts or a `rollout_func`.
    """

    def __init__(self, policy: Policy, settings: VllmSettings, samples_apart: bool) -> None:
        self._settings, self._client, self._vocabulary = settings, Client(settings), policy.head.out_features
        try:
            self._client.wait_until_up()
        except ServerError as error:
            raise ServerError(f"{error} {_OTHER_WAYS}", error.status) from None
        served = self._client.retrying(lambda: served_models(self._client))
        base = next((model for model in served if not model.get("parent")), served[0])
        self.model_name, self.context = str(base.get("root") or base["id"]), base.get("max_model_len")
        self._weights = self._choose_transfer(policy, base["id"], samples_apart)
        self.takes_adapter = isinstance(self._weights, ServedAdapter)
        self._asked: list[Future[list[Completion]]] = []

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._client.stop.clear()
        self._weights.sync()
        with ThreadPoolExecutor(self._settings.vllm_max_concurrency, "grpo-vllm") as self._pool:
            try:
                yield
            except BaseException:
                while wait(self._asked, POLL).not_done:
                    self.interrupt()
                raise
            finally:
                self._asked = []

    def submit(self, prompt: Sequence[int], parameters: Parameters) -> Future[list[Completion]]:
        self._asked.append(self._pool.submit(self._client.retrying, partial(self._complete, prompt, parameters)))
        return self._asked[-1]

    def wait(self, futures: Collection[Future[Any]]) -> None:
        if self._client.stop.is_set():
            raise CancelledError
        wait(futures, POLL, FIRST_COMPLETED)

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self) -> None:
        self._weights.close()

    def _complete(self, prompt: Sequence[int], parameters: Parameters) -> list[Completion]:
        as_ids = {"prompt": list(prompt), "return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = self._weights.complete(parameters | as_ids)
        try:
            choices = [
                Choice(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"])
                for choice in sorted(reply["choices"], key=lambda choice: choice["index"])
            ]
            return checked_completions(choices, parameters, self._vocabulary)
        except (KeyError, TypeError, ValueError) as error:
            message = f"The server's reply cannot be used ({error!r}). It must know `return_token_ids`."
            raise ServerError(message) from None

    def _choose_transfer(self, policy: Policy, name: str, samples_apart: bool) -> ServedAdapter | ServedWeights:
        info, not_as_adapter = self._client.retrying(self._server_info), adapter_obstacle(policy.model)
        if info and not (info["vllm_config"]["lora_config"] and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]):
            flags = "`--enable-lora` and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            not_as_adapter = not_as_adapter or f"the server was not started with {flags}"
        if info and init_edits_base(adapter_config(policy.model)):
            not_as_adapter = not_as_adapter or "`init_lora_weights` has changed the base model"
        if not_as_adapter is None:
            return ServedAdapter(policy.model, self._client, SharedFolder(self._settings))
        not_whole = whole_weights_obstacle(policy)
        if samples_apart and policy.hardware.ranks.count > 1:
            not_whole = not_whole or "with `async_grpo` or `rollout_func`, each rank needs a version of its own"
        if info is None or not_whole:
            not_whole = not_whole or "the server was not started with VLLM_SERVER_DEV_MODE=1, as `trl vllm-serve` is"
            raise no_way_to_send(not_as_adapter, not_whole)
        return ServedWeights(policy, self._client, name, info["vllm_config"], self._settings)

    def _server_info(self) -> dict[str, Any] | None:
        """Return the server's config and environment, or None if it does not have the routes for training."""
        try:
            info = self._client.request("/server_info?config_format=json")
        except ServerError as error:
            if is_transient(error):
                raise
            return None
        return info if isinstance(info, dict) and isinstance(info.get("vllm_config"), dict) else None
