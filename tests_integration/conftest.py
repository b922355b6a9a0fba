"""A small model in a folder, with its tokenizer."""

import shutil
import string

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import simulated_cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    tokens = ["<pad>", "<eos>", "<unk>", *string.ascii_lowercase, *string.digits, " "]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokens), eos_token_id=1, **shape))
    for each in (model, tokenizer):
        each.save_pretrained(place := tmp_path_factory.getbasetemp() / "model")
    return place


@pytest.fixture
def folder_without_weights(folder, tmp_path):
    shutil.copytree(folder, own := tmp_path / "model")
    (own / "model.safetensors").write_bytes(b"")
    return own


@pytest.fixture(autouse=True)
def quick_attention(request, monkeypatch):
    """Triton's interpreter would take minutes for a run. A test that wants our kernels asks for `triton_attention`."""
    if simulated_cuda.is_active() and "triton_attention" not in request.fixturenames:
        monkeypatch.setattr("elbowroom.grpo_replay.model.forward.attention._has_triton", lambda _: False)


@pytest.fixture
def triton_attention():
    pytest.importorskip("triton")
