"""Each back end, an independent reading of FP8, and tiny models built from configs."""

import math
import os
from importlib import import_module

import pytest
import torch

from elbowroom.fp8_kernels import backends

# Triton reads this when it is imported, so test_triton.py runs test_backends.py again in a process that has it.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
BACKENDS = ["interpreter", "interpreter-fp8-hardware"] if INTERPRETING else ["reference", "numba", CUDA]
SHAPE = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 208,  # This leaves a short last block with blocks of 128 and of 32.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts_per_tok": 2}
OPTIONS = {
    "gemma2": {"head_dim": 16},
    "mixtral": {"num_local_experts": 11, **EXPERTS},  # Expert 10 must sort after expert 2.
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 144, "head_dim": 16, **EXPERTS},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 80, **EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, **EXPERTS},
    "mamba": {"state_size": 4},
}


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "hub: downloads SmolLM2-135M-Instruct")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Makes one back end serve, and gives the device for it."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    if request.param == "numba":
        pytest.importorskip("numba")
        return "cpu"
    module = backends.reference
    if INTERPRETING:
        module = import_module("elbowroom.fp8_kernels.backends.gpu.launch")
        monkeypatch.setattr(module, "has_fp8_hardware", lambda _: request.param.endswith("hardware"))
        request.getfixturevalue("exact_interpreter")
    monkeypatch.setattr(backends, "_load", lambda _: module)
    return "cpu"


@pytest.fixture
def exact_interpreter(monkeypatch):
    """The stock interpreter truncates to bfloat16, loses FP8's NaN, and multiplies bfloat16's bits as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    torch_dtypes = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast(builder, source, dtype, _rounding=None):
        before, after = source.dtype.scalar.name, dtype.scalar.name
        if before in torch_dtypes:
            unquantized = torch.from_numpy(source.data.copy()).view(torch_dtypes[before]).float()
            source = TensorHandle(unquantized.numpy(), tl.float32)
        if after != "bf16":
            return stock_cast(builder, source, dtype)
        return TensorHandle(torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder, left, right, *others):
        return stock_dot(builder, cast(builder, left, tl.float32), cast(builder, right, tl.float32), *others)

    for name, function in (("cast_impl", cast), ("create_fp_to_fp", cast), ("create_dot", dot)):
        monkeypatch.setattr(InterpreterBuilder, name, function)


def _code_value(byte, fraction_bits, bias):
    exponent, fraction = (byte & 0x7F) >> fraction_bits, (byte & (2**fraction_bits - 1)) / 2**fraction_bits
    magnitude = (1 + fraction) * 2.0 ** (exponent - bias) if exponent else fraction * 2.0 ** (1 - bias)
    if fraction_bits == 3 and byte & 0x7F == 0x7F:
        magnitude = math.nan
    if fraction_bits == 2 and exponent == 31:
        magnitude = math.nan if fraction else math.inf
    return -magnitude if byte & 0x80 else magnitude


@pytest.fixture(scope="session")
def plain_dequantize():
    """The independent reference: the formats' definitions, and an index into the scales for every weight."""
    formats = {torch.float8_e4m3fn: (3, 7), torch.float8_e5m2: (2, 15)}
    tables = {dtype: torch.tensor([_code_value(b, *form) for b in range(256)]) for dtype, form in formats.items()}

    def dequantize(codes, grid, block):
        device, codes, grid = codes.device, codes.detach().cpu(), grid.detach().cpu()
        if grid.dtype in (torch.uint8, torch.float8_e8m0fnu):
            grid = torch.tensor([2.0 ** (b - 127) for b in range(255)] + [math.nan])[grid.view(torch.uint8).long()]
        rows, columns = (torch.arange(size) // side for size, side in zip(codes.shape[-2:], block, strict=True))
        return (tables[codes.dtype][codes.view(torch.uint8).long()] * grid.float()[..., rows[:, None], columns]).to(
            device
        )

    return dequantize


@pytest.fixture
def make_model():
    def make(model_type="llama", auto="AutoModelForCausalLM", **options):
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **SHAPE | OPTIONS.get(model_type, {}) | options)
        model = getattr(transformers, auto).from_config(config).eval()
        for name, weight in model.named_parameters():
            if name.endswith("bias") and model_type != "mamba":
                weight.data.normal_(0, 0.1)
        return model

    return make


@pytest.fixture
def dequantized_copy(plain_dequantize):
    """Copy an FP8 model's weight values into an unquantized model, and freeze them."""

    def fill(unquantized, fp8):
        for path, module in fp8.named_modules():
            for name, block in getattr(module, "block_sizes", {}).items():
                weight = unquantized.get_parameter(f"{path}.{name}").requires_grad_(False)
                weight.copy_(plain_dequantize(getattr(module, name), getattr(module, f"{name}_scale_inv"), block))
        return unquantized

    return fill


@pytest.fixture
def logits():
    ids = torch.randint(2, SHAPE["vocab_size"], (2, 9), generator=torch.Generator().manual_seed(0))
    return lambda model: model(input_ids=ids.to(model.device), use_cache=False).logits


@pytest.fixture
def add_lora():
    """Adapters that are not zero, with the same values for models of the same shape."""

    def add(model, **options):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
        torch.manual_seed(1)
        for name, weight in sorted(model.named_parameters()):
            if "lora_A" in name or "lora_B" in name:
                weight.data.copy_(torch.randn(weight.shape) * 0.1)
        return model

    return add


@pytest.fixture
def gradients(logits):
    def of(model):
        torch.manual_seed(2)
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        out = logits(model)
        grads = torch.autograd.grad(out.float().square().mean(), list(trainable.values()), materialize_grads=True)
        return {"logits": out.detach(), **dict(zip(trainable, grads, strict=True))}

    return of


@pytest.fixture
def saved_bytes():
    """What a forward pass keeps for backward, apart from parameters."""

    def measure(module, forward):
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = forward()
        assert output.requires_grad
        parameters = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
        return sum(size for address, size in kept.items() if address not in parameters)

    return measure
