"""A merged model against plain peft on plain transformers."""

import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from elbowroom.grpo_replay import InputError, merge_adapter
from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.merge.tensor_files import Layout, TensorFiles, write_shards

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
NESTED = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("elbowroom.grpo_replay.merge.base_weights._BLOCK_VALUES", 256)
    monkeypatch.setattr("elbowroom.grpo_replay.merge.tensor_files._SHARD_BYTES", 30_000)


@pytest.fixture
def adapt(make_model, tokenizer, as_if_trained):
    """Saves a base and an adapter on it, and gives the adapted model."""

    def make(config, kind="llama", dtype=torch.float32, **shape):
        make_model(kind, **shape).to(dtype).save_pretrained("base", max_shard_size=20_000)
        tokenizer.save_pretrained("base")
        adapted = as_if_trained(peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config))
        adapted.save_pretrained("adapter")
        return adapted

    return make


def merged(model_class=AutoModelForCausalLM):
    model, report = model_class.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    return model


def names_in(folder):
    return {name for path in Path(folder).glob("model*.safetensors") for name in load_file(path)}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {"tie_word_embeddings": True}, {"use_dora": True}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"trainable_token_indices": [4, 7]}),
        ("qwen2", {}, {"bias": "all", "modules_to_save": ["input_layernorm"]}),
        ("qwen2", {}, {"target_modules": ["q_proj"], "lora_bias": True}),
        ("gpt2", {}, {}),
        ("gpt_neox", {}, {}),
        ("mixtral", EXPERTS, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("gpt_oss", EXPERTS | {"head_dim": 8}, {"target_modules": [], "target_parameters": ["gate_up_proj"]}),
    ],
)
def test_merged_logits_are_the_adapters(adapt, logits_of, kind, shape, options):
    adapted = adapt(peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options), kind, **shape)
    merge_adapter("adapter", "merged")
    torch.testing.assert_close(logits_of(merged()), logits_of(adapted), atol=2e-4, rtol=1e-4)
    assert names_in("merged") - names_in("base") <= {"lm_head.weight"}
    assert not torch.allclose(logits_of(adapted), logits_of(AutoModelForCausalLM.from_pretrained("base")), atol=0.01)


@pytest.mark.parametrize("config", [peft.IA3Config(), peft.LoHaConfig(r=2, target_modules=["q_proj", "down_proj"])])
def test_other_kinds_of_adapter(adapt, logits_of, config):
    adapted = adapt(config, attention_bias=True)
    merge_adapter("adapter", "merged")
    torch.testing.assert_close(logits_of(merged()), logits_of(adapted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe"])
def test_a_multimodal_model_keeps_its_tower(make_multimodal, make_trainer, as_if_trained, logits_of, lora, kind):
    load = make_multimodal(kind, "base")
    as_if_trained((trainer := make_trainer("base", peft_config=lora)).model)
    trainer.save_model("adapter")
    merge_adapter("adapter", "merged")
    torch.testing.assert_close(logits_of(load("merged")), logits_of(trainer.model), atol=1e-4, rtol=1e-4)
    assert names_in("merged") == names_in("base")


def test_added_tokens(make_model, tokenizer, as_if_trained, logits_of, lora):
    make_model(tie_word_embeddings=True).save_pretrained("base")
    (model := AutoModelForCausalLM.from_pretrained("base")).resize_token_embeddings(60)
    (adapted := as_if_trained(peft.get_peft_model(model, lora))).save_pretrained("adapter", save_embedding_layers=True)
    merge_adapter("adapter", "merged")
    torch.testing.assert_close(logits_of(merged()), logits_of(adapted), atol=1e-4, rtol=1e-4)
    assert merged().config.tie_word_embeddings


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_bf16_base_is_rounded_once(adapt, lora, dtype):
    adapted = adapt(lora, dtype=torch.bfloat16).float()
    merge_adapter("adapter", "merged", dtype=dtype)
    expected = adapted.merge_and_unload().to(torch.float32 if dtype else torch.bfloat16)
    torch.testing.assert_close(merged().state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("kind", "options", "is_stored"),
    [
        ("llama", NESTED, False),
        ("llama", NESTED, True),
        ("llama", {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "q_proj"]}, False),
        ("llama", {"load_in_8bit": True}, False),
        ("llama", {"load_in_8bit": True}, True),
        ("gpt2", {"load_in_4bit": True}, False),
        ("phimoe", {"load_in_4bit": True}, False),
    ],
)
def test_qlora(make_model, make_trainer, as_if_trained, logits_of, lora, kind, options, is_stored):
    pytest.importorskip("bitsandbytes")
    make_model(kind, hidden_size=64, intermediate_size=128).save_pretrained(base := "base")
    quantization = BitsAndBytesConfig(**options)
    if is_stored:
        loaded = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, device_map="cpu")
        loaded.save_pretrained(base := "quantized")
    trainer = make_trainer(base, peft_config=lora, quantization_config=None if is_stored else quantization)
    expected = logits_of(as_if_trained(trainer.model))
    trainer.save_model("adapter")
    merge_adapter("adapter", "merged")
    merge_adapter("adapter", "unrounded", base="base", original_weights=True)
    error, without = (
        (logits_of(AutoModelForCausalLM.from_pretrained(f)) - expected).norm() for f in ("merged", "unrounded")
    )
    assert error < without * (0.9 if "load_in_8bit" in options else 1e-3)  # 8-bit layers round their inputs too.
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())


def test_a_stored_record_of_quantization_means_what_it_did(adapt, lora):
    pytest.importorskip("bitsandbytes")
    adapt(lora, dtype=torch.bfloat16)
    merge_adapter("adapter", "told", quantization_config=BitsAndBytesConfig(**NESTED), dtype="float32")
    shutil.copy(Path(__file__).parent / "samples/base-quantization-1/base_quantization.json", "adapter")
    merge_adapter("adapter", "merged", dtype="float32")
    told = AutoModelForCausalLM.from_pretrained("told").state_dict()
    torch.testing.assert_close(merged().state_dict(), told, atol=4e-3, rtol=0)  # The record says bfloat16.


def test_the_command_gives_a_folder_that_stops_and_chats_as_in_training(model_folder, make_trainer, lora, capsys):
    trainer = make_trainer(
        str(model_folder), rows=[{"prompt": [{"role": "user", "content": "a"}]}] * 2, peft_config=lora
    )
    trainer.save_model("adapter")
    (model_folder / "tokenizer.model").write_bytes(b"pieces")
    assert main(["merge", "adapter", "merged"]) == 0
    assert merged().generation_config.eos_token_id == [1, 2]
    assert AutoTokenizer.from_pretrained("merged").chat_template == trainer.processing_class.chat_template
    assert Path("merged/tokenizer.model").read_bytes() == b"pieces"
    assert not list(Path("merged").glob("adapter*"))
    assert main(["merge", "adapter", "merged"]) == 2
    assert "is not an empty folder" in capsys.readouterr().err


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: cut_short(next(Path("base").glob("*1-of-*"))), "cannot be read as a model's weights"),
        (lambda: next(Path("base").glob("*1-of-*")).unlink(), "cannot be read as a model's weights"),
        (lambda: cut_short("base/model.safetensors.index.json"), "index.json is damaged"),
        (lambda: cut_short("adapter/adapter_config.json"), "adapter_config.json is damaged"),
        (lambda: cut_short("adapter/adapter_model.safetensors"), "adapter's weights cannot be read"),
        (lambda: Path("adapter/adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (lambda: Path("adapter/adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda: Path("adapter/base_quantization.json").write_text("[]"), "base_quantization.json is damaged"),
        (lambda: transformers.LlamaConfig(hidden_size=64, num_hidden_layers=2).save_pretrained("base"), "does not fit"),
    ],
)
def test_damage_is_named_and_nothing_is_left(adapt, lora, damage, message):
    adapt(lora)
    damage()
    with pytest.raises(InputError, match=message):
        merge_adapter("adapter", "merged")
    assert sorted(path.name for path in Path().iterdir()) == ["adapter", "base"]


@pytest.mark.parametrize(("scale", "dtype", "warns"), [(1, None, False), (1e-4, None, True), (1e-4, "float32", False)])
def test_a_change_that_rounding_swallows_is_reported(adapt, lora, caplog, scale, dtype, warns):
    lora.lora_alpha = 8 * scale
    adapt(lora, dtype=torch.bfloat16)
    merge_adapter("adapter", "merged", dtype=dtype)
    assert ("merge with the dtype float32" in caplog.text) == warns


def test_a_diverged_adapter_is_refused(adapt, lora):
    adapted = adapt(lora)
    next(weight for weight in adapted.parameters() if weight.requires_grad).data[0, 0] = torch.nan
    adapted.save_pretrained("adapter")
    with pytest.raises(InputError, match="NaN or infinite"):
        merge_adapter("adapter", "merged")
    assert not Path("merged").exists()


@pytest.mark.parametrize("seed", range(5))
def test_tensors_that_are_written_in_pieces_read_back(same, seed):
    rng, tensors = random.Random(seed), {}
    for number in range(12):
        shape = [rng.choice([0, 1, 3, 40]) for _ in range(rng.randrange(4))]
        tensors[f"é{number}"] = (torch.randn(shape) * 9).to(rng.choice([torch.bfloat16, torch.float32, torch.int8]))
    layouts = {name: Layout(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    pieces = (
        (name, piece) for name in rng.sample(list(tensors), 12) for piece in torch.atleast_1d(tensors[name]).split(7)
    )
    write_shards(Path(), layouts, pieces)
    same({name: tensor for path in Path().glob("*.safetensors") for name, tensor in load_file(path).items()}, tensors)
    same({name: TensorFiles(Path()).read(name) for name in tensors}, tensors)
