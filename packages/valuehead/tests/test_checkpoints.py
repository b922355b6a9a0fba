"""Saving, and loading each layout that users have."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from elbowroom.valuehead import AutoModelForCausalLMWithValueHead as Causal
from elbowroom.valuehead import AutoModelForSeq2SeqLMWithValueHead as Seq2Seq

SAMPLES, IDS = Path(__file__).with_name("samples"), torch.arange(2, 14).view(2, 6)


def test_a_sharded_save_reloads_here_and_in_plain_transformers(arch, same, tmp_path):
    arch.wrapper.from_pretrained(type(arch.backbone())(arch.backbone().config)).save_pretrained(tmp_path)  # to go stale
    model = arch.model(summary_dropout_prob=0.3)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    loaded = arch.wrapper.from_pretrained(tmp_path)
    same(loaded.state_dict(), model.state_dict())
    same(loaded(**arch.inputs), loaded(**arch.inputs))
    assert loaded.v_head.dropout.p == 0.3
    assert len(list(tmp_path.glob("model-*"))) > 1
    plain, report = arch.wrapper.transformers_parent_class.from_pretrained(tmp_path, output_loading_info=True)
    same(plain.state_dict(), model.pretrained_model.state_dict())
    assert not any(report.values())


@pytest.mark.parametrize("name", ["whole", "sharded", "peft", "t5"])
def test_what_trl_wrote(name, monkeypatch, tmp_path):
    if name == "peft":
        pytest.importorskip("peft")
    monkeypatch.chdir(SAMPLES)  # an adapter names its base
    wrapper, expected = Seq2Seq if name == "t5" else Causal, load_file("trl/values.safetensors")[name]
    assert_close(wrapper.from_pretrained(f"trl/{name}")(IDS, labels=IDS)[2], expected)

    model = wrapper.from_pretrained(folder := shutil.copytree(f"trl/{name}", tmp_path / "copy"))
    model.v_head.summary.bias.data += 1
    model.save_pretrained(folder)
    assert_close(wrapper.from_pretrained(folder)(IDS, labels=IDS)[2], expected + 1)


def test_our_stored_sample():
    model = Causal.from_pretrained(SAMPLES / "format-1")
    assert_close(model(IDS)[2], load_file(SAMPLES / "trl/values.safetensors")["whole"])
    assert model.v_head.dropout.p == 0.25


def test_the_stored_sample_with_an_adapter(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(SAMPLES)  # its base is trl/base
    assert_close(Causal.from_pretrained("format-1-adapter")(IDS)[2], load_file("trl/values.safetensors")["peft"])


def write(tensors, path, shards=1):
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    if shards == 1:
        return (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    places = {key: f"{index % shards}{path.suffix}" for index, key in enumerate(tensors)}
    for name in set(places.values()):
        write({key: tensor for key, tensor in tensors.items() if places[key] == name}, path.with_name(name))
    return Path(f"{path}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def parts(model):
    head = {f"v_head.{key}": tensor for key, tensor in model.v_head.state_dict().items()}
    return model.pretrained_model.state_dict(), head


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
@pytest.mark.parametrize("beside", [None, "value_head.safetensors", "value_head.bin"])
@pytest.mark.parametrize(
    ("file", "shards"), [(f, n) for f in ("model.safetensors", "pytorch_model.bin") for n in (1, 3)]
)
def test_layouts(llama, same, tmp_path, file, shards, beside, prefix):
    backbone, head = parts(model := llama.model())
    model.config.save_pretrained(folder := tmp_path / "inner")
    write({prefix + key: tensor for key, tensor in backbone.items()} | ({} if beside else head), folder / file, shards)
    if beside:
        write(head, folder / beside)
    (loaded := Causal.from_pretrained(tmp_path, subfolder="inner")).save_pretrained(tmp_path / "again")
    same(loaded.state_dict(), model.state_dict())
    same(load_file(tmp_path / "again" / "model.safetensors"), backbone)


def test_an_adapter_and_transformers_options(llama, lora, same, tmp_path):
    llama.backbone().save_pretrained(tmp_path / "base")
    model = Causal.from_pretrained(tmp_path / "base", peft_config=lora(), torch_dtype=torch.bfloat16, device_map="cpu")
    model.save_pretrained(tmp_path / "tuned")
    (tmp_path / "tuned/README.md").write_text("mine")
    model.save_pretrained(tmp_path / "tuned")
    assert (tmp_path / "tuned/README.md").read_text() == "mine"
    assert not list((tmp_path / "tuned").glob("model*"))
    for is_trainable in (False, True):
        loaded = Causal.from_pretrained(tmp_path, subfolder="tuned", dtype="bfloat16", is_trainable=is_trainable)
        same(loaded(IDS), model(IDS))
        assert any(weight.requires_grad for weight in loaded.pretrained_model.parameters()) == is_trainable
    with pytest.raises(FileExistsError, match="holds an adapter"):
        llama.model().save_pretrained(tmp_path / "tuned")


def test_a_subclasss_modules_and_a_compiled_backbone(llama, same, tmp_path):
    class WithCost(Causal):
        def _init_weights(self, **_):
            self.cost_head = torch.nn.Linear(16, 1)

    model = WithCost.from_pretrained(llama.backbone())
    expected, model.pretrained_model = model.state_dict(), torch.compile(model.pretrained_model, backend="eager")
    model.save_pretrained(tmp_path)
    same(WithCost.from_pretrained(tmp_path).state_dict(), expected)
    with pytest.raises(ValueError, match=r"cost_head.*this class lacks it"):
        Causal.from_pretrained(tmp_path)


def test_a_folder_from_a_bare_model(architecture, tmp_path):
    architecture("bart").backbone().model.save_pretrained(tmp_path)
    assert type(Seq2Seq.from_pretrained(tmp_path).pretrained_model) is transformers.BartForConditionalGeneration


class Hostile:
    def __reduce__(self):
        return pytest.fail, ("a pickle's code was run",)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("renamed", r"has value_head\.dense\.weight"),
        ("half", r"lacks v_head\.summary\.bias"),
        ("two", "different value heads"),
        ("narrow", r"has the shape \[1, 3\], and this model's has \[1, 16\]"),
        ("pickle", "holds more than tensors"),
        ("cut", r"value_head\.safetensors cannot be read"),
        ("newer", "from a newer elbowroom"),
    ],
)
def test_a_faulty_head_is_named(llama, tmp_path, fault, message):
    backbone, head = parts(model := llama.model())
    model.pretrained_model.save_pretrained(tmp_path)
    model_file, head_file = tmp_path / "model.safetensors", tmp_path / "value_head.safetensors"
    {
        "renamed": lambda: write(backbone | {"value_head.dense.weight": torch.ones(1)}, model_file),
        "half": lambda: write({"v_head.summary.weight": torch.ones(1, 16)}, head_file),
        "two": lambda: [
            write(backbone | head, model_file),
            write({key: -tensor for key, tensor in head.items()}, head_file),
        ],
        "narrow": lambda: write(head | {"v_head.summary.weight": torch.ones(1, 3)}, head_file),
        "pickle": lambda: torch.save(head | {"more": Hostile()}, head_file.with_suffix(".bin")),
        "cut": lambda: head_file.write_bytes(b"version https"),
        "newer": lambda: save_file(head, head_file, {"elbowroom.valuehead": '{"version": 2}'}),
    }[fault]()
    with pytest.raises(ValueError, match=message):
        Causal.from_pretrained(tmp_path)


def test_a_head_under_another_name_is_named_in_the_warning(llama, tmp_path, caplog):
    (backbone := llama.backbone()).save_pretrained(tmp_path)
    write(backbone.state_dict() | {"critic.weight": torch.ones(1, 16)}, tmp_path / "model.safetensors")
    Causal.from_pretrained(tmp_path)
    assert "does not use: critic.weight" in caplog.text


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("moves", range(-1, 5))
def test_an_interrupted_save_is_the_old_model_or_is_refused(llama, same, tmp_path, monkeypatch, moves, is_first):
    old, new, left, replace = llama.model(), llama.model(v_head_init_strategy="normal"), iter(range(moves)), os.replace
    if not is_first:
        old.save_pretrained(tmp_path)

    def interrupted(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync" if moves < 0 else "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            new.save_pretrained(tmp_path, max_shard_size="10KB")
    if moves < 0 and not is_first:
        same(Causal.from_pretrained(tmp_path).state_dict(), old.state_dict())
    else:
        with pytest.raises((ValueError, OSError), match=r"interrupted|config\.json"):
            Causal.from_pretrained(tmp_path)
    new.save_pretrained(tmp_path)
    same(Causal.from_pretrained(tmp_path).state_dict(), new.state_dict())
