"""`memory_budget`: the plan, staying within it, and going on when a step runs out all the same."""

import gc
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from elbowroom.fp8_kernels import quantize_model
from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.config.settings import HardwareSettings, LoadingSettings, MemorySettings
from elbowroom.grpo_replay.memory import footprint, planner
from elbowroom.grpo_replay.memory.workload import describe_workload
from elbowroom.grpo_replay.model.hardware import choose_hardware
from elbowroom.grpo_replay.model.loading.spec import resolve_model
from elbowroom.memory_utils import available_memory, clear_device_cache
from elbowroom.offload_weights import streaming_handle
from elbowroom.offload_weights.tiers.place import is_ram_backed
from grpo_runs import run
from measures import assert_same_result, command, mib
from tiny_architectures import store_tiny

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="a CPU's budget needs it")
AMPLE = "64GiB"  # or all that the device has


def flags_for(folder, tmp_path, prompt, device="cpu"):
    (rows := tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": prompt}) + "\n") * 4)
    text = "--reward length(target=2) --lora-r 4 --max-completion-length 8 --max-steps 1 --entropy-coef 0.1"
    text += " --use-cpu" * (device == "cpu")
    return [*text.split(), "--model", str(folder), "--dataset", str(rows), "--output-dir", str(tmp_path / "out")]


@pytest.mark.parametrize(
    ("budget", "message"),
    [("much", "`memory_budget` must be"), ("10MiB", r"The smallest that would do is [\d.]+.iB\. LoRA would")],
)
def test_a_budget_that_cannot_do_is_refused_before_any_weight_is_read(folder_without_weights, budget, message):
    with pytest.raises(ValueError, match=message):
        GRPOTrainer(folder_without_weights, lambda **_: [], GRPOConfig(memory_budget=budget), [{"prompt": "a"}])


def test_garbage_does_not_count_against_the_budget(folder_without_weights, device):
    def smallest():
        config = GRPOConfig(memory_budget="1MiB", use_cpu=device == "cpu")
        with pytest.raises(ValueError, match="would do") as refusal:
            GRPOTrainer(folder_without_weights, lambda **_: [], config, [{"prompt": "a"}])
        return mib("would do is {}", str(refusal.value))

    first = smallest()
    cycle = [torch.ones(2**28, dtype=torch.uint8, device=device)]
    cycle.append(cycle)
    gc.collect()  # it is old now, so no quick collection finds it
    del cycle
    assert smallest() < first + 64


def test_plan_prints_and_reads_no_weights(folder_without_weights, capsys, tmp_path):
    flags = flags_for(folder_without_weights, tmp_path, "a")
    assert main(["plan", *flags, "--memory-budget", AMPLE, "--micro-batch-size", "2"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"micro_batch_size +2\n.*\n  frozen weights +\d+.iB\n.* of a budget of ", printed, re.DOTALL)
    assert not (tmp_path / "out").exists()


@on_linux
def test_activations_stay_within_a_budget_that_they_would_pass(folder, tmp_path, device):
    flags = [
        *flags_for(folder, tmp_path, "a" * (800 if device == "cpu" else 2000), device),
        "--share-prompts",
        "false",
        "--beta",
        "0.1",
        "--memory-budget",
    ]
    budget = mib("would do is {}", command("plan", *flags, "1MiB")) + 10
    tight, loose = (mib("memory: {} measured", command("train", *flags, size)) for size in (f"{budget}MiB", AMPLE))
    assert tight <= budget < loose


def flags_for_large_model(folder, tmp_path, device="cpu"):
    shutil.copytree(folder, large := tmp_path / "large")
    config = transformers.AutoConfig.from_pretrained(folder, intermediate_size=2**15, num_hidden_layers=12)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(0.01)
    model.save_pretrained(large)  # 579 MiB in float32, and 163 in FP8
    flags = [*flags_for(large, tmp_path, "a", device), "--lora-target-modules", "q_proj"]
    return [*flags, "--max-completion-length", "2", "--num-generations", "2", "--per-device-train-batch-size", "2"]


@on_linux
@pytest.mark.parametrize("fp8", ["false", "true"])
def test_weights_that_pass_the_budget_are_never_held_even_while_they_load(folder, tmp_path, device, fp8):
    flags = [*flags_for_large_model(folder, tmp_path, device), "--fp8", fp8]
    budget = mib("would do is {}", command("plan", *flags, "--memory-budget", "1MiB")) + 10
    printed = command("train", *flags, "--memory-budget", f"{budget}MiB")
    assert mib("weight_budget +{}", printed) < 80
    assert mib("memory: {} measured", printed) <= budget


@on_linux
def test_the_plan_allows_for_what_a_first_run_takes_to_compile_its_kernels(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    flags = [*flags_for_large_model(folder, tmp_path), "--max-completion-length", "8", "--weight-budget", "100MiB"]
    first, second = (command("train", *flags, "--memory-budget", AMPLE) for _ in range(2))
    assert any((tmp_path / "numba").rglob("*_attend*"))
    allowed = mib("libraries +{}", first) - (footprint._CPU_LIBRARY_BYTES + footprint._NUMBA_BYTES) / 2**20
    assert mib("memory: {} measured", first) - mib("memory: {} measured", second) <= allowed + 10


@on_linux
def test_a_large_head_beside_streamed_fp8_weights_is_held_once(folder, tmp_path):
    shutil.copytree(folder, large := tmp_path / "large")
    config = transformers.AutoConfig.from_pretrained(
        folder, vocab_size=3 * 2**16, hidden_size=512, tie_word_embeddings=True
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(large)  # 384 MiB in float32
    flags = [*flags_for(large, tmp_path, "a"), "--fp8", "--weight-budget", "385MiB", "--max-completion-length", "1"]
    budget = mib("would do is {}", command("plan", *flags, "--memory-budget", "1MiB"))
    assert mib("memory: {} measured", command("train", *flags, "--memory-budget", f"{budget}MiB")) <= budget


@on_linux
def test_all_weights_train_and_resume_in_the_smallest_budget(folder, tmp_path, device):
    shutil.copytree(folder, large := tmp_path / "large")
    config = transformers.AutoConfig.from_pretrained(folder, vocab_size=2**18, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(large)  # the head has 128 MiB
    flags = [flag for flag in flags_for(large, tmp_path, "a", device) if flag not in ("--lora-r", "4")]
    flags += "--max-completion-length 1 --micro-batch-size 4 --optim sgd --beta 0.1 --sync-ref-model".split()  # noqa: SIM905
    budget = mib("would do is {}", command("plan", *flags, "--memory-budget", "1MiB"))
    for more in ([], ["--max-steps", "2", "--resume-from-checkpoint", str(tmp_path / "out/checkpoint-1")]):
        printed = command("train", *flags, *more, "--memory-budget", f"{budget}MiB")
        assert mib("gradients +{}", printed) > 128
        assert mib("memory: {} measured", printed) <= budget
        assert "ran out of memory" not in printed


@on_linux
@pytest.mark.parametrize("may_checkpoint", [None, False])
def test_a_step_that_really_runs_out_shrinks_and_has_the_same_gradient(folder, device, may_checkpoint, caplog):
    class Hog(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            clear_device_cache(garbage_collection=True)
            count = (available_memory(device) - room) // 2**24  # A GPU's free memory may lie in several segments.
            self.held = [torch.ones(2**24, dtype=torch.uint8, device=device) for _ in range(count)]

    # On a CPU, four rows take about 165 MiB and one takes under 60. The RSS varies, so the room is far from both.
    room = (144 if device == "cuda" else 100) * 2**20
    clear_device_cache(garbage_collection=True)
    held = torch.cuda.memory_reserved() + 2**30 if device == "cuda" else psutil.Process().memory_info().rss
    options = {"prompt": "a" * 800, "share_prompts": False, "activation_checkpointing": may_checkpoint, "max_steps": 1}
    options |= {"memory_budget": held + 2**30, "micro_batch_size": 4, "offload_activations": False}
    got = run(folder, ["lora"], device, [Hog()], **options)
    assert "A step ran out of memory" in caplog.text
    assert may_checkpoint is None or got.rows[-1] < 4
    assert_same_result(got, run(folder, ["lora"], device, **options | {"memory_budget": None}), ["pieces"], device)


def test_rollouts_and_passes_without_gradients_shrink_too(folder, tmp_path):
    def evaluated(most_rows):
        def limit(_, inputs):
            if len(inputs[0]) > most_rows:
                raise torch.OutOfMemoryError

        options = {"max_completion_length": 4, "per_device_eval_batch_size": 16, "share_prompts": False, "beta": 0.1}
        found, config = [], GRPOConfig(tmp_path, bf16=False, **options)
        adapter = LoraConfig()
        trainer = GRPOTrainer(
            folder, lambda completion_ids, **_: found.extend(completion_ids) or [0] * 16, config, peft_config=adapter
        )
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:  # The policy moves away from its reference, as it does in training.
                torch.nn.init.normal_(weight, std=0.3, generator=torch.Generator().manual_seed(0))
        trainer.model.get_input_embeddings().register_forward_pre_hook(limit)
        return found, trainer.evaluate([{"prompt": "a"}, {"prompt": "bc"}])["eval_kl"]

    tokens, kl = evaluated(99)
    assert kl > 1e-3
    assert evaluated(3) == (tokens, pytest.approx(kl, rel=1e-3))


@pytest.mark.parametrize("form", ["bin", "fp8", "adapter", "own code", "loaded", "bf16"])
def test_every_form_of_a_model_trains_as_it_does_with_no_budget(folder, tmp_path, device, form):
    shutil.copytree(folder, own := tmp_path / "model")
    names, options = ["lora"], {}
    if form == "bin":
        torch.save(load_file(own / "model.safetensors"), own / "pytorch_model.bin")
        (own / "model.safetensors").unlink()
    elif form == "fp8":
        quantize_model(transformers.AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(own)
    elif form == "adapter":
        for name in ("model.safetensors", "config.json"):
            (own / name).unlink()
        get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), LoraConfig()).save_pretrained(own)
        names = []
    elif form == "own code":
        code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
        (own / "own.py").write_text(code)
        classes = {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
        (own / "config.json").write_text(json.dumps(json.loads((own / "config.json").read_text()) | classes))
        options = {"trust_remote_code": True}
    elif form == "bf16":
        options = {"model_init_kwargs": {"dtype": "bfloat16"}, "speculative_tokens": 0}  # Rounding would change tokens.

    def source():
        return transformers.AutoModelForCausalLM.from_pretrained(folder) if form == "loaded" else own

    plain = run(source(), names, device, **options)
    for streams in ([], ["stream"]):
        got = run(source(), [*names, *streams], device, memory_budget=AMPLE, **options)
        assert_same_result(got, plain, ["pieces"], device)  # a weight's alignment differs, and a BLAS's order with it
        assert type(got.trainer.model.get_base_model()) is type(plain.trainer.model.get_base_model())
        assert got.trainer.model.dtype == plain.trainer.model.dtype
    stats = streaming_handle(got.trainer.model).stats
    assert stats.peak_bytes <= stats.budget_bytes < stats.streamed_bytes


@on_linux
@pytest.mark.parametrize("case", ["stacked experts in QLoRA", "a vision tower"])
def test_the_smallest_budget_holds_for_weights_that_a_config_does_not_show(tmp_path, case):
    if is_qlora := "QLoRA" in case:
        pytest.importorskip("bitsandbytes")
        store_tiny("qwen3_moe", model := tmp_path / "model", moe_intermediate_size=2**13)  # 96 MiB of experts
    else:
        model_class = store_tiny("qwen3_vl", model := tmp_path / "model")
        (config := transformers.AutoConfig.from_pretrained(model)).vision_config.intermediate_size = 2**19  # 256 MiB
        model_class(config).save_pretrained(model)
    flags = [*flags_for(model, tmp_path, "a"), "--lora-target-modules", "q_proj", *["--load-in-4bit"] * is_qlora]
    budget = mib("would do is {}", command("plan", *flags, "--memory-budget", "1MiB")) + 10
    printed = command("train", *flags, "--memory-budget", f"{budget}MiB")
    assert mib("memory: {} measured", printed) <= budget
    assert mib("frozen weights +{}", printed) == pytest.approx(96 * is_qlora, abs=8)


def test_tied_embeddings_with_a_saved_head_fit_the_least_streamed_weights(tmp_path):
    store_tiny("llama", tmp_path / "base", tie_word_embeddings=True, vocab_size=2**14)
    config = GRPOConfig(str(tmp_path), use_cpu=True, max_steps=1, max_completion_length=2, save_strategy="no")
    adapter, hardware = LoraConfig(modules_to_save=["lm_head"]), choose_hardware(HardwareSettings.of(config))
    spec = resolve_model(tmp_path / "base", LoadingSettings.of(config), hardware, adapter, None)
    work = describe_workload(spec, [], 1, MemorySettings.of(config), hardware, adapter)
    config.weight_budget = min(choices.weight_budget or 2**30 for choices in planner._candidates(work, 1))
    trainer = GRPOTrainer(tmp_path / "base", lambda **_: [0, 1] * 4, config, [{"prompt": "a"}], peft_config=adapter)
    assert trainer.train().global_step == 1


def test_a_refusal_holds_nothing_against_a_second_try(folder_without_weights):
    def tokenizers():
        gc.collect()
        return sum(issubclass(type(thing), transformers.PreTrainedTokenizerBase) for thing in gc.get_objects())

    before = tokenizers()
    with pytest.raises(ValueError, match="would do") as refusal:
        GRPOTrainer(folder_without_weights, lambda **_: [], GRPOConfig(memory_budget="1MiB"), [{"prompt": "a"}])
    assert (tokenizers(), refusal.value.__traceback__ is not None) == (before, True)


@on_linux
def test_fp8_weights_do_not_wait_in_a_temporary_folder_that_is_ram(folder, tmp_path, monkeypatch):
    def mapped_from_ram(**options):
        config = GRPOConfig(str(tmp_path), use_cpu=True, fp8=True, weight_budget="600KiB", **options)
        trainer = GRPOTrainer(folder, lambda **_: [], config, peft_config=LoraConfig())
        return trainer and any(part.path.startswith("/dev/shm/#") for part in psutil.Process().memory_maps())

    if not is_ram_backed(Path("/dev/shm")) or is_ram_backed(Path("/var/tmp")):
        pytest.skip("needs one folder in RAM and one on a disk")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert not mapped_from_ram()
    with pytest.warns(RuntimeWarning, match="RAM-backed"):
        assert mapped_from_ram(offload_dir="/dev/shm")


def test_a_run_in_fp8_does_not_resume_a_run_in_floats(folder, tmp_path):
    def make(fp8):
        options = {"max_steps": 1, "num_generations": 2, "max_completion_length": 2, "disable_tqdm": True}
        config = GRPOConfig(str(tmp_path), use_cpu=True, fp8=fp8, save_steps=1, **options)
        rows, adapter = [{"prompt": "count on from 1"}] * 8, LoraConfig(r=2, target_modules="all-linear")
        return GRPOTrainer(folder, lambda prompts, **_: [0.0] * len(prompts), config, rows, peft_config=adapter)

    make(fp8=False).train()
    with pytest.raises(ValueError, match="`fp8` was False in the run of"):
        make(fp8=True).train(resume_from_checkpoint=True)


def test_the_plan_counts_the_other_columns_of_rows_on_disk(folder_without_weights, tmp_path, capsys):
    flags = flags_for(folder_without_weights, tmp_path, "a")
    rows = [{"prompt": "a", "page": "x" * 2**20 * size} for size in (0, 8, 0, 2)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["plan", *flags]) == 0
    assert mib("rows +{}", capsys.readouterr().out) == pytest.approx(3 * 8 + 2, abs=1)
