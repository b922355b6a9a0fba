"""Contract tests: each one fails if PyTorch changes a private or undocumented API that the package relies on."""

import copy
import inspect
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from elbowroom.memory_utils import private_api
from elbowroom.memory_utils.budget.allocator_hook import AllocatorHook, load_allocator_hook

# If DDP holds a group's last reference, it frees the group with the GIL held, and may deadlock with gloo's threads.
GROUPS = []


@pytest.fixture
def ddp(tmp_path):
    """A DDP wrapper in a process group of one rank, with a frozen weight and with buffers."""
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    GROUPS.append(dist.group.WORLD)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].weight.requires_grad_(False)
    yield DistributedDataParallel(model)
    dist.destroy_process_group()


def test_the_version_counts_gradient_accumulation():
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    grad, version = weight.grad, private_api.tensor_version(weight.grad)
    grad.sum()
    assert private_api.tensor_version(grad) == version
    weight.sum().backward()
    assert weight.grad is grad
    assert private_api.tensor_version(grad) > version


def test_foreach_copy_writes_in_place():
    targets = [torch.zeros(1), torch.zeros(2)]
    private_api.foreach_copy(targets, torch.arange(3.0).split([1, 2]))
    assert torch.cat(targets).tolist() == [0, 1, 2]


def test_torch_still_declares_the_function_that_clears_cublas_workspaces():
    """A CPU build lacks the function itself, but its type stubs list it."""
    assert "def _cuda_clearCublasWorkspaces(" in (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_clearing_cublas_workspaces_frees_memory():
    matrix = torch.ones(8, 8, device="cuda")
    matrix @ matrix
    before = torch.cuda.memory_allocated()
    private_api.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() < before


def test_graph_leaves_are_the_tensors_that_get_gradients():
    first, second, unused = (torch.ones(1, requires_grad=True) for _ in range(3))
    loss = (first * second + first + torch.ones(1)).sum()
    assert sorted(map(id, private_api.graph_leaves([loss]))) == sorted([id(first), id(second)])
    assert private_api.graph_leaves([unused])[0] is unused


def test_ddp_lists_the_parameters_that_it_averages(ddp):
    trainable = [id(weight) for weight in ddp.parameters() if weight.requires_grad]
    assert list(map(id, private_api.ddp_synced_parameters(ddp))) == trainable
    with ddp.no_sync():
        assert private_api.ddp_synced_parameters(ddp) == []


def test_ddp_reports_a_communication_hook(ddp):
    assert not private_api.ddp_has_comm_hook(ddp)
    ddp.register_comm_hook(None, allreduce_hook)
    assert private_api.ddp_has_comm_hook(ddp)


def test_ddp_has_the_attributes_that_are_read(ddp):
    assert (ddp.process_group, ddp.device, ddp.static_graph) == (dist.group.WORLD, torch.device("cpu"), False)


def test_ddp_communicates_only_on_entry(ddp, monkeypatch):
    calls, broadcast = [], dist._broadcast_coalesced

    def record_all_reduce(group, bucket):
        calls.append("gradients")
        return allreduce_hook(group, bucket)

    def step():
        ddp(torch.randn(4, 2)).sum().backward()

    monkeypatch.setattr(dist, "_broadcast_coalesced", lambda *args: calls.append("buffers") or broadcast(*args))
    ddp.register_comm_hook(None, record_all_reduce)
    step()  # After the first step, DDP wants to rebuild its buckets.
    calls.clear()
    with private_api.ddp_without_collectives(ddp):
        assert not ddp.reducer._rebuild_buckets()
        step()
        step()
    assert calls == ["buffers"]
    step()
    assert calls == ["buffers", "buffers", "gradients"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_the_cpu_allocator_calls_posix_memalign():
    hook = load_allocator_hook()
    assert isinstance(hook, AllocatorHook), hook


def test_a_transformers_model_names_its_attention():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    assert private_api.attention_implementation(model) == "eager"


@pytest.mark.parametrize("name", ["SFTTrainer", "DPOTrainer"])
def test_trls_trainers_keep_their_metrics_and_their_count_of_tokens_where_we_look(name):
    source = inspect.getsource(getattr(pytest.importorskip("trl"), name))
    assert "self._metrics[mode][" in source
    assert "self._total_train_tokens +=" in source


def test_one_models_fused_head_takes_less_memory_for_the_same_result():
    transformers, utils = pytest.importorskip("transformers"), pytest.importorskip("trl.trainer.utils")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=40_000)
    narrowed = transformers.AutoModelForCausalLM.from_config(config).eval()
    other, ids, results = copy.deepcopy(narrowed), torch.randint(40_000, (1, 128)), []
    for model in (narrowed, other):
        utils.add_fused_lm_head(model)
    private_api.narrow_trl_head(narrowed, 1000)
    for model in (narrowed, other):
        with torch.profiler.profile(profile_memory=True) as profile:
            (loss := model(input_ids=ids, labels=ids, fused_lm_head=True).loss).backward()
        results.append(
            (loss, model.lm_head.weight.grad, max(event.self_cpu_memory_usage for event in profile.events()))
        )
    torch.testing.assert_close(results[0][:2], results[1][:2])
    assert results[0][2] < results[1][2] / 4
    assert inspect.signature(narrowed.forward) == inspect.signature(other.forward)
