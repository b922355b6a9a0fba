import json
import shutil

import pytest
import torch

from elbowroom.fp8_kernels import load_fp8_model, quantize_model
from elbowroom.fp8_kernels.checkpoint import conversion
from elbowroom.fp8_kernels.cli import main

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def source(make_model, tmp_path):
    make_model().save_pretrained(tmp_path / "source")
    (tmp_path / "source/tokenizer.json").write_text("{}")
    return tmp_path / "source"


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_quantize_writes_what_loading_would_make(make_model, logits, tmp_path, monkeypatch, capsys, model_type):
    make_model(model_type).save_pretrained(tmp_path / "source", max_shard_size="200KB")
    monkeypatch.setattr(conversion, "SHARD_BYTES", 50_000)
    assert run("quantize", tmp_path / "source", tmp_path / "new/fp8") == 0
    assert "Quantizing: 100%" in capsys.readouterr().err
    assert len(list((tmp_path / "new/fp8").glob("model-*-of-*.safetensors"))) > 1
    assert torch.equal(logits(load_fp8_model(tmp_path / "new/fp8")), logits(quantize_model(make_model(model_type))))


def test_quantize_records_its_options_and_keeps_the_tokenizer(source, tmp_path):
    (tmp_path / "fp8").mkdir()
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("a")
    assert run("quantize", source, tmp_path / "fp8", "--block-size", "128x64", "--skip", "down_proj") == 0
    config = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]
    assert config["weight_block_size"] == [128, 64]
    assert config["modules_to_not_convert"] == [*(f"model.layers.{n}.mlp.down_proj" for n in (0, 1)), "lm_head"]
    assert {path.name for path in (tmp_path / "fp8").rglob("*")} == {path.name for path in source.rglob("*")}


@pytest.mark.parametrize("steps", range(4))
def test_an_interrupted_conversion_leaves_nothing_that_loads(source, tmp_path, monkeypatch, steps):
    publish, calls = conversion._publish, iter(range(steps))

    def publish_or_stop(path, folder):
        if next(calls, None) is None:
            shutil.copytree(tmp_path / "out", tmp_path / "killed")  # A kill would leave this, with no clean-up.
            raise KeyboardInterrupt
        publish(path, folder)

    monkeypatch.setattr(conversion, "_publish", publish_or_stop)
    assert run("quantize", source, tmp_path / "out/fp8") == 130
    for folder in (tmp_path / "killed").iterdir():
        with pytest.raises(FileNotFoundError):
            load_fp8_model(folder)
    assert not list((tmp_path / "out").rglob("*.*"))


def test_inspect_measures_and_estimates_errors(source, make_model, plain_dequantize, tmp_path, capsys):
    def inspect(*arguments):
        capsys.readouterr()
        assert run("inspect", *arguments, "--json") == 0
        return next(entry for entry in json.loads(capsys.readouterr().out)["tensors"] if entry["name"] == UP)

    weight, layer = make_model().get_parameter(UP), quantize_model(make_model()).model.layers[1].mlp.up_proj
    error = ((plain_dequantize(layer.weight, layer.weight_scale_inv, (1, 32)) - weight).norm() / weight.norm()).item()
    run("quantize", source, tmp_path / "fp8")
    probe, measured, estimated = (
        inspect(source),
        inspect(tmp_path / "fp8", "--original", source),
        inspect(tmp_path / "fp8"),
    )
    assert probe["error"] == measured["error"] == pytest.approx(error)
    assert estimated["error"] == pytest.approx(error, rel=0.15)
    assert (probe["stored_bytes"], probe["fp8_bytes"], measured["stored_bytes"]) == (208 * 64 * 4, 208 * 72, 208 * 72)

    assert run("inspect", tmp_path / "fp8") == 0
    shown = capsys.readouterr().out
    assert "Layout: fp8, blocks of 1x32." in shown
    assert f"{UP} 208x64 float8_e4m3fn 0.01 MB 1x32 {estimated['error']:.2%}" in " ".join(shown.split())


def test_mistakes_are_messages(source, tmp_path, capsys):
    run("quantize", source, tmp_path / "fp8")
    for arguments, message in (
        (("quantize", source, source), "exists already"),
        (("quantize", tmp_path / "fp8", tmp_path / "other"), "FP8 already"),
        (("quantize", source, tmp_path / "other", "--skip", "nothing"), "names no part"),
        (("inspect", tmp_path / "absent"), "There is no folder"),
        (("inspect", source, "--original", source), "is not FP8"),
    ):
        assert run(*arguments) == 2
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fp8", "source"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intermediate_size": 128}, "the checkpoint gives it [64, 208], the config [64, 128]"),
        ({"attention_bias": True}, "k_proj.bias: it is missing"),
        ({"hidden_size": "x"}, "config.json is not valid"),
    ],
)
def test_a_source_that_does_not_fit_its_config(source, tmp_path, capsys, settings, message):
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    assert run("quantize", source, tmp_path / "fp8") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("width", "flags", "notes"),
    [
        (256, [], ["vLLM cannot serve blocks of 1x32.", "For vLLM, quantize with --block-size 128x128"]),
        (256, ["--block-size", "128x128"], []),
        (64, ["--block-size", "128x128"], ["vLLM refuses this model in blocks of 128x128"]),
    ],
)
def test_quantize_says_what_vllm_can_serve(make_model, tmp_path, capsys, width, flags, notes):
    make_model(hidden_size=width, intermediate_size=256).save_pretrained(tmp_path / "source")
    assert run("quantize", tmp_path / "source", tmp_path / "fp8", *flags) == 0
    printed = "".join(capsys.readouterr())
    assert ("vLLM" in printed) == bool(notes)
    assert all(note in printed for note in notes)
