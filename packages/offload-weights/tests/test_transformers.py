"""transformers and peft on streamed models, and `load_streamed`."""

import copy
import gc
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from elbowroom.offload_weights import load_streamed, stream_weights, streaming_handle
from elbowroom.offload_weights.checkpoint.lazy import LazyTensor
from elbowroom.offload_weights.stream import placement
from elbowroom.offload_weights.tiers import cpu, gpu, rates
from elbowroom.offload_weights.tiers.stores import DiskStore

IDS = torch.arange(2, 20).view(2, 9)
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"n_positions": 32},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.1} | options
    return get_peft_model(model, LoraConfig(**options))


def train(model, device):
    torch.manual_seed(2)
    trainable, ids = [tensor for tensor in model.train().parameters() if tensor.requires_grad], IDS.to(device)
    optimiser, seen = torch.optim.SGD(trainable, 0.1), []
    for _ in range(2):
        optimiser.zero_grad()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimiser.step()
        seen.append([loss, *(tensor.grad for tensor in trainable)])
    return seen


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "dora", "saved head"])
def test_lora_trains_as_when_resident(make_model, stream, same, device, order, way):
    options = {"dora": {"use_dora": True}, "saved head": {"modules_to_save": ["lm_head"]}}.get(way, {})
    models = [make_model(attn_implementation="eager").to(device) for _ in range(2)]
    for model in models if way in ("checkpoint", "reentrant") else ():
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": way == "reentrant"})
        model.enable_input_require_grads()
    handle = stream(models[0]) if order == "after" else None
    model, resident = (adapted(llm, **options) for llm in models)
    handle = handle or stream(model)
    same(train(model, device), train(resident, device))
    model, resident = model.eval().merge_and_unload(), resident.eval().merge_and_unload()
    same(model(IDS.to(device)).logits, resident(IDS.to(device)).logits)
    handle.remove()
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in resident.parameters()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_loaded_model_runs_and_saves_as_a_resident_one(
    make_model, smallest, same, tmp_path, device, architecture, dtype
):
    make_model(architecture, **ARCHITECTURES[architecture]).to(dtype).save_pretrained(
        folder := tmp_path / "model", max_shard_size="60KB"
    )
    resident = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    options = {"dtype": "float32", "device": device, "offload_dir": tmp_path / "edits"}
    model = load_streamed(folder, budget=smallest(load_streamed, folder, **options), **options)
    resident, ids = resident.to(device), IDS.to(device)
    assert (type(model), model.training, model.name_or_path) == (type(resident), False, str(folder))
    same(model(ids).logits, resident(ids).logits)
    same(
        *(
            llm.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits
            for llm in (model, resident)
        )
    )
    stats = streaming_handle(model).stats
    assert stats.peak_bytes <= stats.budget_bytes < stats.streamed_bytes
    assert not (tmp_path / "edits").exists()  # nothing was copied

    for name, llm in (("ours", model), ("resident", resident)):
        llm.save_pretrained(tmp_path / name)
    same(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "resident")))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_are_used_in_any_order(make_model, stream, same, monkeypatch, implementation):
    monkeypatch.setattr(cpu, "_COLD_OPERATIONS", 0)  # so that only what is used is counted
    model = make_model("mixtral", num_local_experts=8, experts_implementation=implementation)
    resident = copy.deepcopy(model).requires_grad_(False)
    stats = stream(model).stats
    for token in range(2, 12):
        same(model(torch.tensor([[token]])).logits, resident(torch.tensor([[token]])).logits)
    assert implementation != "eager" or stats.loaded_bytes < 10 * stats.streamed_bytes / 2


def test_weights_keep_the_alignment_that_decides_their_rounding(make_model, smallest, stream, same, tmp_path):
    make_model(hidden_size=256).save_pretrained(tmp_path)
    for padding in range(0, 32, 8):
        tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt", "padding": "x" * padding})
        resident, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS[:1, :1]
        expected = resident(ids).logits
        same(load_streamed(tmp_path, budget=smallest(load_streamed, tmp_path))(ids).logits, expected)
        stream(resident)
        same(resident(ids).logits, expected)


def test_edits_and_a_save_over_its_own_folder_leave_it_whole(make_model, smallest, same, tmp_path):
    make_model().save_pretrained(tmp_path)
    stored = (tmp_path / "model.safetensors").read_bytes()
    model, other = load_streamed(tmp_path, budget=smallest(load_streamed, tmp_path)), make_model()
    for llm in (model, other):
        llm.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    assert (tmp_path / "model.safetensors").read_bytes() == stored
    model.save_pretrained(tmp_path)
    same(model.state_dict(), other.state_dict())
    same(load_file(tmp_path / "model.safetensors"), other.state_dict())


def test_options_reach_transformers(make_model, tmp_path):
    model = make_model()
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path / "inner")
    loaded = load_streamed(tmp_path, subfolder="inner", budget="100KiB", attn_implementation="eager", use_cache=False)
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert loaded.generation_config.max_new_tokens == 3
    judge = transformers.AutoModelForSequenceClassification
    assert load_streamed(tmp_path / "inner", budget="100KiB", model_class=judge, num_labels=1)(IDS).logits.shape == (
        2,
        1,
    )
    with pytest.raises(TypeError, match="budgte"):
        load_streamed(tmp_path / "inner", budget="100KiB", budgte=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tensor", r"is missing 1 of the model's tensors, such as model\.norm\.weight"),
        ("cut", r"in .*model\.safetensors: it ends at byte"),
        ("pointer", "a Git LFS pointer"),
        ("pickle", "Other formats cannot be read in place"),
        ("escape", "not a file beside it"),
        ("quantized", "is quantized"),
    ],
)
def test_a_faulty_checkpoint_is_named(make_model, tmp_path, fault, message):
    (model := make_model()).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    if fault == "tensor":
        save_file({name: tensor for name, tensor in model.state_dict().items() if name != "model.norm.weight"}, path)
    elif fault in ("cut", "pointer"):
        path.write_bytes(path.read_bytes()[:-9] if fault == "cut" else b"version https://git-lfs.github.com/spec/v1\n")
    elif fault == "quantized":
        (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": {"a": 1}}))
    else:
        path.rename(tmp_path / "pytorch_model.bin")
        if fault == "escape":
            (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../a"}}))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_streamed(tmp_path, budget="1MiB")


@pytest.mark.parametrize(
    "convert",
    [
        lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
        lambda a, b: torch.cat([a, b], -1).chunk(3, 1)[2].contiguous(),
        lambda a, b: a.view(4, 2, 3, 48).transpose(1, 2).reshape(24, 48),
        lambda a, b: a.t().contiguous()[5:],
        lambda a, b: (a.bfloat16().float() + b).mul_(2),
        lambda a, b: a.bfloat16().double(),
    ],
)
def test_conversions_of_lazy_tensors(same, tmp_path, convert):
    store, tensors = DiskStore(tmp_path), torch.randn(2, 24, 48)
    result = convert(*(LazyTensor.of(store.put(tensor.flatten()), tensor.shape, store) for tensor in tensors))
    same(result.read() if isinstance(result, LazyTensor) else result, convert(*tensors))


@pytest.mark.hub
def test_a_real_model_by_name(same):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load_streamed(name, budget="130MiB", dtype=torch.float32)
    resident = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    same(model(IDS).logits, resident(IDS).logits)


def test_transformers_trainer_trains_and_saves_an_adapter(make_model, stream, same, tmp_path):
    pytest.importorskip("accelerate")
    models = [adapted(make_model()) for _ in range(2)]
    stream(models[0])
    for index, model in enumerate(models):
        options = transformers.TrainingArguments(tmp_path / str(index), max_steps=2, report_to=[], use_cpu=True)
        transformers.Trainer(model, options, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    same(*(load_file(tmp_path / index / "checkpoint-2" / "adapter_model.safetensors") for index in "01"))


def test_lora_on_stacked_experts(make_model, stream, same):
    model, resident = (make_model("mixtral", num_local_experts=4) for _ in range(2))
    stream(model)
    options = {"target_modules": [], "target_parameters": ["experts.down_proj"], "lora_dropout": 0}
    same(*(train(adapted(llm, **options), "cpu") for llm in (model, resident)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_from_pretrained_lets_go_of_its_file(make_model, tmp_path):
    make_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=4).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = model(IDS).logits.detach()
    stream_weights(model, budget="20MiB")
    gc.collect()
    assert str(tmp_path / "model.safetensors") not in Path("/proc/self/maps").read_text()
    assert model(IDS).logits.equal(expected)


@pytest.fixture
def with_vision(tmp_path):
    """Its tower is larger than its language model."""
    text = {"vocab_size": 96, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 512, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"patch_size": 2})
    (model := transformers.Qwen3_5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    return model


def test_idle_modules_take_none_of_the_budget_and_still_work(with_vision, smallest, same, tmp_path, device):
    options = {"device": device, "idle": ["model.visual"]}
    budget, tower = smallest(load_streamed, tmp_path, **options), with_vision.to(device).model.visual.blocks[0].mlp
    assert budget < tower.linear_fc1.weight.nbytes < smallest(load_streamed, tmp_path, device=device)
    model = load_streamed(tmp_path, budget=budget, **options)
    same(model(IDS.to(device), use_cache=False).logits, with_vision(IDS.to(device), use_cache=False).logits)
    assert streaming_handle(model).stats.peak_bytes <= budget
    same(model.model.visual.blocks[0].mlp(hidden := torch.randn(3, 64, device=device)), tower(hidden))
    with pytest.raises(ValueError, match="`idle` has 'visual'"):
        stream_weights(with_vision, budget="1GiB", idle=["visual"])


def test_the_text_model_of_a_multimodal_checkpoint_loads_alone(with_vision, same, tmp_path):
    model = load_streamed(tmp_path, budget="1MiB", device="cpu", model_class=transformers.AutoModelForCausalLM)
    assert type(model) is transformers.Qwen3_5ForCausalLM
    same(model(IDS, use_cache=False).logits, with_vision(IDS, use_cache=False).logits)


def test_scales_are_never_dropped(make_model, tmp_path):
    make_model().save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors") | {"lm_head.weight_scale": torch.ones(())}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    with pytest.raises(ValueError, match=r"lm_head\.weight_scale, which its layer would not apply"):
        load_streamed(tmp_path, budget="1MiB")
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with pytest.raises(ValueError, match="is quantized"):
        load_streamed(tmp_path, budget="1MiB")


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_weights_cross_the_link_in_their_stored_dtype(make_model, smallest, same, tmp_path, device, architecture):
    make_model(architecture, **ARCHITECTURES[architecture]).bfloat16().save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).to(device)
    options = {"device": device, "dtype": torch.float32}
    model = load_streamed(tmp_path, budget=smallest(load_streamed, tmp_path, **options), **options)
    handle = streaming_handle(model)
    with torch.no_grad(), handle.counting_as("first"):
        same(model(IDS.to(device)).logits, plain(IDS.to(device)).logits)
    assert handle.stats.link_bytes == {"first": handle.stats.loaded_bytes / 2}
    model(IDS.to(device))
    assert handle.stats.link_bytes.total() == handle.stats.loaded_bytes / 2 > handle.stats.link_bytes["first"]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("free", "has_folder", "pinned"), [(2**30, False, {True}), (2**17, False, {True, False}), (2**30, True, {False})]
)
def test_a_gpu_streams_from_pinned_memory_as_far_as_the_host_has_room(
    make_model, same, tmp_path, monkeypatch, free, has_folder, pinned
):
    make_model(num_hidden_layers=4).bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(placement, "available_host_memory", lambda: free)
    monkeypatch.setattr(gpu, "_WIDENING_BYTES", 1000)
    copies, copy_ = [], gpu.Gpu.copy
    monkeypatch.setattr(gpu.Gpu, "copy", lambda *given: (copies.append(given[1:3]), copy_(*given)))
    options = {"device": "cuda", "dtype": torch.float32, "offload_dir": tmp_path if has_folder else None}
    model = load_streamed(tmp_path, budget=None, **options)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).cuda()
    same(model(IDS.cuda()).logits, plain(IDS.cuda()).logits.detach())
    sources = [weight._binding.weight.source for weight in model.model.layers.parameters()]
    assert {source.runs[0].backing.is_pinned for source in sources} == pinned
    assert (
        sum(source.stored_bytes(0, source.numel) for source in sources if source.runs[0].backing.is_pinned)
        <= 0.4 * free
    )
    assert {(target.dtype, source.dtype) for target, source in copies if source.is_cpu} == {(torch.bfloat16,) * 2}


def test_the_rates_of_a_disk_and_of_a_link_are_measured(tmp_path, device):
    (file := tmp_path / "weights").write_bytes(bytes(2**20))
    found = [rates.disk_rate(file), rates.disk_rate(tmp_path / "new")]
    found += [rates.gpu_link_rate(torch.device("cuda", 0))] if device == "cuda" else []
    assert all(1e4 < rate < 1e13 for rate in found)
    assert list((tmp_path / "new").iterdir()) == []
