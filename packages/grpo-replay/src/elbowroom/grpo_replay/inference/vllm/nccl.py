"""Broadcasting whole weights to a server's GPUs, with vLLM's own NCCL weight transfer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import ServerError
from .client import Client


class NcclSender:
    """Joins the server's workers in an NCCL group at the first `send`. They reach this process on `port`.

    It is also the client and the weight source that vLLM's `NCCLTrainerWeightTransferEngine` calls back.
    """

    def __init__(self, client: Client, device: torch.device, port: int) -> None:
        self._client, self._device, self._port = client, device, port
        self._engine: Any = None
        self._outline: Sequence[tuple[str, Tensor]] = ()
        self._tensors: Iterable[tuple[str, Tensor]] = ()

    def send(self, outline: Sequence[tuple[str, Tensor]], tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Send `tensors`. `outline` has their names, shapes and dtypes, which the server needs first."""
        self._outline, self._tensors = outline, tensors
        try:
            with torch.cuda.device(self._device):
                self._engine = self._engine or self._join()
                self._engine.send_weights()
        except RuntimeError as error:
            raise ServerError(
                f"The weights could not be sent over NCCL: {error} The server needs other GPUs than the trainer's, and "
                "to reach it on `vllm_group_port`. Without `--weight-transfer-config`, a folder is used instead."
            ) from error

    def _join(self) -> Any:
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine
        from vllm.utils.network_utils import get_ip

        size = self._client.request("/get_world_size")["world_size"] + 1
        # Packing would take buffers of 2 GiB on both sides, which no plan has room for.
        info = NCCLTrainerInitInfo(get_ip(), self._port, size, packed=False, rank=0)
        return NCCLTrainerWeightTransferEngine.trainer_init(info, client=self, source=self)

    def metadata(self) -> list[Any]:
        from vllm.distributed.weight_transfer.base import ParamMeta

        return [ParamMeta(name, like.dtype, tuple(like.shape)) for name, like in self._outline]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._tensors)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._client.request("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._client.request("/start_weight_update", {})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._client.request("/update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._client.request("/finish_weight_update", {})
