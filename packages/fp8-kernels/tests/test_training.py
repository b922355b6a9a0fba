import pytest
import torch
import transformers
from torch import nn
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from elbowroom.fp8_kernels import allow_fp8_training, fuse_lora, quantize_model

ROWS = [{"input_ids": list(range(start, start + 8)), "labels": list(range(start, start + 8))} for start in (5, 30)]


class Untrainable(FineGrainedFP8HfQuantizer):
    """As transformers 5.17 has it."""

    is_trainable = False


@pytest.fixture
def make_trainer(tmp_path):
    def make(model, device="cpu"):
        options = {"max_steps": 12, "learning_rate": 0.02, "logging_steps": 1, "save_steps": 12, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", report_to="none", **options)
        return transformers.Trainer(model, arguments, train_dataset=ROWS)

    return make


@pytest.fixture
def refused_model(make_model):
    model = quantize_model(make_model())
    model.hf_quantizer = Untrainable(transformers.FineGrainedFP8Config())
    return model


def test_trainer_trains_inside_the_context(refused_model, add_lora, make_trainer, device, tmp_path):
    model = add_lora(refused_model, task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="do not support training"):
        make_trainer(model)
    with allow_fp8_training(), fuse_lora(model):
        trainer = make_trainer(model, device)
        trainer.train()
    assert trainer.state.log_history[11]["loss"] < trainer.state.log_history[0]["loss"] / 2
    assert refused_model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    assert (tmp_path / "checkpoint-12/adapter_model.safetensors").exists()
    assert isinstance(model.hf_quantizer, Untrainable)


def test_our_own_models_need_adapters_and_no_context(make_model, add_lora, make_trainer):
    model = quantize_model(make_model())
    with allow_fp8_training(), pytest.raises(ValueError, match="attach trainable adapters"):
        make_trainer(model)
    assert make_trainer(add_lora(model)).model.get_base_model() is model


def test_other_quantizations_are_still_refused(refused_model, add_lora, make_trainer):
    refused_model.hf_quantizer.quantization_config.quant_method = "awq"
    with allow_fp8_training(), pytest.raises(ValueError, match="quantized with awq"):
        make_trainer(add_lora(refused_model))


def test_a_layer_with_no_backward_is_refused(refused_model, add_lora, make_trainer):
    class InferenceOnly(nn.Linear):
        def forward(self, x):
            return x.detach() @ self.weight.to(x.dtype).T

    model = add_lora(refused_model)
    refused_model.model.layers[0].self_attn.q_proj.base_layer.__class__ = InferenceOnly
    with allow_fp8_training(), pytest.raises(ValueError, match=r"q_proj\.base_layer has no backward pass"):
        make_trainer(model)


def test_the_check_is_put_back_after_nesting_and_errors():
    original = transformers.trainer.validate_quantization_for_training
    with allow_fp8_training():
        outer = transformers.trainer.validate_quantization_for_training
        with pytest.raises(KeyError), allow_fp8_training():
            raise KeyError
        assert transformers.trainer.validate_quantization_for_training is outer is not original
    assert transformers.trainer.validate_quantization_for_training is original
