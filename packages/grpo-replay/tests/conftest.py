"""Tiny models built from configs, a character tokenizer, and a trainer over them."""

import gc
import runpy
import string
import threading
import types
import zlib
from pathlib import Path
from unittest import mock

import peft
import psutil
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy
from elbowroom.grpo_replay.config.settings import HardwareSettings, PolicySettings
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.requests import StopRule
from elbowroom.grpo_replay.model.hardware import choose_hardware
from elbowroom.grpo_replay.model.policy import Policy
from elbowroom.grpo_replay.types import Completion, Group, Prompt

SPECIAL = ["<pad>", "<eos>", "<turn>", "<unk>"]
CHARACTERS = string.ascii_lowercase + string.digits + " +=?:\n"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening | default('') }}{% endif %}"
)
SHAPE = {
    "vocab_size": len(SPECIAL) + len(CHARACTERS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large, so that a token's position and context show in its logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "hub: downloads SmolLM2-135M-Instruct")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def tokenizer():
    backend = Tokenizer(models.WordLevel({t: i for i, t in enumerate([*SPECIAL, *CHARACTERS])}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture
def make_model():
    def make(kind="llama", auto=transformers.AutoModelForCausalLM, **options):
        torch.manual_seed(0)
        settings = {name: value for name, value in (SHAPE | options).items() if value != "unset"}
        return auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()

    return make


@pytest.fixture
def model_folder(make_model, tokenizer, tmp_path):
    folder = tmp_path / "model"
    make_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def make_multimodal(tokenizer):
    """Writes a checkpoint with a vision tower, and gives a way to load it as other tools do."""

    def make(kind, folder):
        text = SHAPE | {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
        vision = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
        if kind == "gemma3":
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
        else:
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 8, "num_position_embeddings": 4}
            rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
            text |= {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
            text |= {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
            text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
        if kind.endswith("moe"):
            text |= {"num_experts": 2, "num_experts_per_tok": 2}
            text |= {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, weight in model.named_parameters():  # Stored samples need the same values in any transformers.
            weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return lambda place=folder: type(model).from_pretrained(place)

    return make


@pytest.fixture
def logits_of():
    return lambda model: model.eval()(input_ids=torch.arange(4, 13, device=model.device)[None]).logits.detach().cpu()


@pytest.fixture
def as_if_trained():
    def change(model):
        torch.manual_seed(1)
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
        return model

    return change


@pytest.fixture
def make_policy():
    def make(model, device="cpu", **options):
        config = GRPOConfig(**{"use_cpu": device == "cpu", "bf16": False} | options)
        return Policy(model.to(device), PolicySettings.of(config), choose_hardware(HardwareSettings.of(config)))

    return make


@pytest.fixture
def make_group():
    """A group from lists of tokens. Other keywords give each completion's fields, as lists."""

    def make(prompt, completions, version=0, **fields):
        made = [
            Completion(
                **{"token_ids": tuple(ids), "sampling_logps": (-1.0,) * len(ids), "sampling_entropy": 0.0}
                | {"truncated": False}
                | {name: values[index] for name, values in fields.items()}
            )
            for index, ids in enumerate(completions)
        ]
        return Group(Prompt({"prompt": "?"}, tuple(prompt)), tuple(made), version)

    return make


@pytest.fixture
def plain_logps():
    """The independent reference: one sequence, alone, through the model's own forward."""

    def logps(model, prompt, completion, temperature=1.0):
        ids = torch.tensor([[*prompt, *completion]], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        return (logits.float() / temperature).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]

    return logps


def share_of_digits(completion_ids, **_):
    digits = range(len(SPECIAL) + 26, len(SPECIAL) + 36)
    return [sum(token in digits for token in ids) / len(ids) + ids[0] / 1000 for ids in completion_ids]


@pytest.fixture
def digit_reward():
    return share_of_digits


@pytest.fixture
def make_trainer(make_model, tokenizer, tmp_path):
    """Keywords that are not the trainer's own go to its config."""

    def make(model=None, reward=share_of_digits, rows=None, **options):
        kind = GRPOStrategy.get_trainer_class(async_grpo=options.get("async_grpo", False))
        names = ("eval_dataset", "callbacks", "peft_config", "optimizers", "quantization_config")
        names += ("train_dataset", "processing_class", "tools", "environment_factory", "rollout_func")
        rows = [{"prompt": f"{'x' * (n % 3)}{n}+1="} for n in range(12)] if rows is None else rows
        arguments = {"train_dataset": rows, "processing_class": tokenizer}
        arguments |= {name: options.pop(name) for name in names if name in options}
        defaults = {
            "output_dir": tmp_path / "run",
            "use_cpu": True,
            "num_generations": 4,
            "max_completion_length": 6,
            "max_steps": 2,
            "learning_rate": 1e-2,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        return kind(make_model() if model is None else model, reward, GRPOConfig(**defaults | options), **arguments)

    return make


@pytest.fixture
def by_quantile():
    """A context in which a new run draws its tokens as those of the stored checkpoints did."""
    return lambda: mock.patch.object(LocalEngine, "draws_by_quantile", property(lambda _: True, lambda *_: None))


@pytest.fixture
def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")


@pytest.fixture
def weights_of():
    return lambda trainer: {n: w.detach().clone() for n, w in trainer.model.named_parameters() if w.requires_grad}


@pytest.fixture
def same():
    return lambda got, expected: torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.fixture
def column():
    """A metric at each step that has it."""
    return lambda trainer, name: [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.fixture
def leaves_nothing_running():
    def running():
        gc.collect()
        return {t for t in threading.enumerate() if t.name.startswith("grpo-")}, set(psutil.Process().children())

    before = running()
    yield
    assert running() == before


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Drawing takes longer than a tiny run. A test that wants the plot asks for `plot`."""
    if "plot" not in request.fixturenames:
        monkeypatch.setattr("elbowroom.grpo_replay.report.files.RunFiles.plot_reward", lambda self: None)


@pytest.fixture(autouse=True)
def own_data_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("elbowroom.grpo_replay.data.cache._folder", lambda: tmp_path_factory.getbasetemp() / "cache")


@pytest.fixture
def plot():
    return "reward.png"


@pytest.fixture(scope="session")
def agents():
    """The names in agent_models.py."""
    return types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("agent_models.py"))))


@pytest.fixture
def make_agent(agents, make_trainer):
    """A trainer of the model that calls tools. Without an environment, its tool is `add`."""

    def make(model=None, reward=agents.last_result, rows=(), **options):
        acts = "environment_factory" in options or "rollout_func" in options
        defaults = {"processing_class": agents.make_tokenizer(), "max_completion_length": 60}
        defaults |= {} if acts else {"tools": [agents.add]}
        rows = agents.rows() if rows == () else rows
        return make_trainer(model or agents.make_model(), reward, [], **defaults | {"train_dataset": rows} | options)

    return make


@pytest.fixture
def script(monkeypatch):
    """Makes a CPU's rollouts write given turns. It takes a function from a rollout's number to its turns' texts."""

    def use(tokenizer, turns_of):
        record, plans = StopRule.record, {}

        def scripted(rule, request, draws):
            if request not in plans:
                plans[request] = list(turns_of(int(request.seed.rpartition("/")[2])))
            if not request.turn_length:
                request.planned = [*tokenizer.encode(plans[request].pop(0)), tokenizer.eos_token_id]
            return record(rule, request, [(request.planned[request.turn_length], -1.0, 0.0)])

        monkeypatch.setattr(StopRule, "record", scripted)

    return use


@pytest.fixture(scope="session")
def vision():
    """The names in vision_models.py."""
    return types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("vision_models.py"))))


@pytest.fixture
def make_viewer(vision, make_trainer, tmp_path):
    """A trainer of a vision model that is loaded by name, with its processor."""

    def make(family="idefics3", rows=None, **options):
        if not (folder := tmp_path / family).exists():
            vision.save(family, folder)
        # For Qwen3.5, transformers loads its own class of tokenizer, whatever the files say.
        processor = vision.make_processor(family) if "3_5" in family else None
        defaults = {"processing_class": processor, "optim": "sgd", "bf16": False, "shuffle_dataset": False}
        return make_trainer(str(folder), rows=rows or vision.rows(), **defaults | options)

    return make
