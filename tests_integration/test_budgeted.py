"""`budgeted` and `TrainingBudget`, each held to the same training with no budget."""

import copy
import json
import math
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import simulated_cuda
from elbowroom.memory_utils import TrainingBudget, budgeted
from elbowroom.memory_utils.training import weights
from elbowroom.offload_weights import streaming_handle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a CPU's budget needs it")
AMPLE = "64GiB"
TIMES = ("runtime", "per_second", "flos", "memory", "time")


@pytest.fixture(autouse=True)
def nothing_fits_easily(monkeypatch):
    """The model is tiny, so it would not be streamed otherwise."""
    monkeypatch.setattr(weights, "_MODEL_SHARE", 0)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


def text(rng):
    return "".join(rng.choices("abcdef ", k=rng.randint(5, 20)))


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def make(kind, folder, output, device, budget=None, lora=None, subclass=lambda cls: cls, given=None, **options):
    rng, given = random.Random(0), dict(given or {})
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2} | options
    options = {"logging_steps": 1, "save_strategy": "no", "learning_rate": 1e-3, "max_grad_norm": 0} | options
    options = {"use_cpu": device == "cpu", "bf16": False, "disable_tqdm": True, "report_to": []} | options
    adapter = None if lora is None else LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **lora)
    if kind == "Trainer":
        rows = [{"input_ids": [rng.randrange(3, 30) for _ in range(rng.randint(4, 20))]} for _ in range(32)]
        torch.manual_seed(0)
        model = given.pop("model", None) or load(folder)
        given |= {"model": get_peft_model(model, adapter) if adapter else model, "data_collator": pad}
        trainer_class, args = Trainer, TrainingArguments(output, **options)
    else:
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        columns = ["text"] if kind == "SFT" else ["prompt", "chosen", "rejected"]
        rows = datasets.Dataset.from_list([{name: text(rng) for name in columns} for _ in range(32)])
        given = {"model": str(folder), "peft_config": adapter} | given
        options["model_init_kwargs"] = {"use_kernels": False}
        trainer_class, args = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")(output, **options)
    trainer_class = subclass(trainer_class)
    trainer_class = budgeted(trainer_class, budget) if budget else trainer_class
    return trainer_class(args=args, train_dataset=rows, eval_dataset=rows, **given)


def result_of(trainer, *arguments):
    trainer.train(*arguments)
    trainer.evaluate()
    logs = [{k: v for k, v in log.items() if not k.endswith(TIMES)} for log in trainer.state.log_history]
    return logs, {name: weight.detach().clone().cpu() for name, weight in trainer.model.named_parameters()}


def assert_same(got, expected, is_exact):
    torch.testing.assert_close(got[0], expected[0], rtol=1e-5 if is_exact else 2e-3, atol=0 if is_exact else 1e-4)
    torch.testing.assert_close(got[1], expected[1], rtol=0, atol=0 if is_exact else 5e-4)


def fail_above(model, rows, in_backward=True):
    """Run out of memory for a batch of more rows. In backward, the later layers have their gradients by then."""

    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    def hook(_, __, output):
        if len(output) > rows() and in_backward and output.requires_grad:
            output.register_hook(fail)
        elif len(output) > rows():
            fail()

    layer = next(module for name, module in model.named_modules() if name.endswith("layers.1.mlp"))
    return layer.register_forward_hook(hook)


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all"])
@pytest.mark.parametrize("kind", ["Trainer", "SFT", "DPO"])
def test_logs_and_weights_are_those_of_no_budget(folder, tmp_path, device, kind, lora):
    if device == "cuda" and kind != "Trainer":
        pytest.importorskip("triton")
    trainer = make(kind, folder, tmp_path, device, AMPLE, lora)
    assert "weights are streamed" in trainer.memory_savings
    assert_same(result_of(trainer), result_of(make(kind, folder, tmp_path, device, None, lora)), device == "cpu")
    assert "streamed" not in trainer.memory_savings  # What was spare has gone to the weights.
    assert ("state and the gradients are offloaded" in trainer.memory_savings) == (lora is None)


@pytest.mark.parametrize(("kind", "lora"), [("Trainer", None), ("SFT", {}), ("DPO", {}), ("DPO", None)])
def test_a_step_that_runs_out_is_split_and_done_again_with_the_same_logs(folder, tmp_path, kind, lora, caplog):
    trainer, calls = make(kind, folder, tmp_path, "cpu", AMPLE, lora), []

    class Count(TrainerCallback):
        def on_substep_end(self, *_, **__):
            calls.append(True)

    trainer.add_callback(Count())
    fail_above(trainer.model, lambda: 2 if calls[2:] else 99)  # This is from the third step's second batch on.
    assert_same(result_of(trainer), result_of(make(kind, folder, tmp_path, "cpu", None, lora)), is_exact=False)
    size = 1 if kind == "DPO" else 2
    assert (
        f"training runs in micro-batches of {size}; evaluation runs in micro-batches of {size}"
        in trainer.memory_savings
    )
    assert "A step ran out of memory, and is done again" in caplog.text


def test_a_step_that_is_done_again_has_the_same_dropout(folder, tmp_path):
    trainer, sizes = make("Trainer", folder, tmp_path, "cpu", AMPLE, {"lora_dropout": 0.3}), []
    fail_above(trainer.model, lambda: 0 if trainer.state.global_step == 3 and not sizes and not sizes.append(1) else 99)
    assert_same(
        result_of(trainer), result_of(make("Trainer", folder, tmp_path, "cpu", None, {"lora_dropout": 0.3})), True
    )
    assert sizes


def with_own_loss(parent):
    class Contrastive(parent):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).logits.var(0).mean()

    return Contrastive


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("Trainer", {"subclass": with_own_loss}, "Contrastive has a loss of its own"),
        ("Trainer", {"lora": {"lora_dropout": 0.1}}, "dropout depends on the batch"),
        ("Trainer", {"neftune_noise_alpha": 5}, "NEFTune depends on the batch"),
        ("DPO", {"loss_type": ["sigmoid", "aot"]}, "the aot loss depends on the batch"),
    ],
)
def test_a_batch_is_not_split_where_that_could_change_the_gradient(folder, tmp_path, kind, options, reason):
    trainer = make(kind, folder, tmp_path, "cpu", AMPLE, **options)
    fail_above(trainer.model, lambda: 2)
    with pytest.raises(torch.OutOfMemoryError, match=f"The batch is not split, as {reason}"):
        trainer.train()


@pytest.mark.parametrize(("first", "second"), [(AMPLE, AMPLE), (AMPLE, None), (None, AMPLE)])
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all"])
def test_checkpoints_resume_with_or_without_a_budget(folder, tmp_path, first, second, lora):
    whole = result_of(make("Trainer", folder, tmp_path, "cpu", first, lora, save_strategy="steps", save_steps=2))
    (tmp_path / "checkpoint-4" / "trainer_state.json").unlink()  # A kill has cut this one short.
    resumed = make("Trainer", folder, tmp_path, "cpu", second, lora)
    got = result_of(resumed, True if second else str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(got[1], whole[1], rtol=0, atol=0)


def test_the_best_model_is_loaded_and_saved(folder, tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    trainer = make("Trainer", folder, tmp_path, "cpu", AMPLE, greater_is_better=True, **options)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert trainer.state.best_global_step < 4
    best, final = (
        AutoModelForCausalLM.from_pretrained(path) for path in (trainer.state.best_model_checkpoint, tmp_path / "final")
    )
    torch.testing.assert_close(final.state_dict(), best.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_the_users_schedule_still_reaches_their_optimizer(folder, tmp_path):
    def result(budget):
        model = load(folder)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        given = {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}
        return result_of(make("Trainer", folder, tmp_path, "cpu", budget, given=given))

    assert_same(result(AMPLE), result(None), is_exact=True)


def test_an_optimizer_that_cannot_be_offloaded_keeps_its_weights_resident(folder, tmp_path):
    trainer = make("SFT", folder, tmp_path, "cpu", AMPLE, optim="adafactor")
    assert streaming_handle(trainer.model) is None
    assert_same(result_of(trainer), result_of(make("SFT", folder, tmp_path, "cpu", optim="adafactor")), is_exact=True)


def test_a_model_that_fits_easily_ends_with_no_saving_and_nothing_is_patched(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_MODEL_SHARE", 0.5)
    members = dict(vars(Trainer))
    (trainer := make("Trainer", folder, tmp_path, "cpu", AMPLE)).train()
    assert trainer.memory_savings == "Within 64.00 GiB: nothing needs to be saved."
    assert (trainer.model.model.gradient_checkpointing, dict(vars(Trainer))) == (False, members)


def test_what_cannot_have_a_budget_is_refused(folder, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="takes transformers' `Trainer`"):
        budgeted(dict, AMPLE)
    with pytest.raises(ValueError, match="`budget` must be"):
        budgeted(Trainer, "much")
    with pytest.raises(ValueError, match="cannot use `model_init`"):
        budgeted(Trainer, AMPLE)(model_init=lambda: None)
    with pytest.raises(ValueError, match=r"before any step, which is over the budget of 1\.00 MiB"):
        make("Trainer", folder, tmp_path, "cpu", "1MiB")
    monkeypatch.setitem(sys.modules, "elbowroom.offload_weights", None)
    with pytest.raises(ImportError, match=r"pip install \./packages/offload-weights"):
        make("Trainer", folder, tmp_path, "cpu", AMPLE)


def test_the_private_methods_that_are_overridden_exist():
    ours = {name for name in vars(budgeted(Trainer, AMPLE).__mro__[1]) if name.startswith(("_save", "_load_"))}
    assert ours - set(vars(Trainer)) == {"_load_weights"}


@pytest.mark.parametrize("seed", range(4))
def test_a_plain_loop_has_the_gradient_of_its_whole_batches(folder, device, seed):
    rng = random.Random(seed)
    rows = [{"input_ids": [rng.randrange(3, 30) for _ in range(rng.randint(2, 12))]} for _ in range(rng.randint(5, 9))]
    plain = load(folder).to(device).train()
    plain_optimizer, cut = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9), rng.randint(1, 4)

    def loss_of(model, batch):
        return model(**{name: value.to(device) for name, value in batch.items()}, use_cache=False).loss

    with TrainingBudget(AMPLE, device=device) as budget:
        model = budget.load(folder, trainable=True).train()
        optimizer = budget.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        fail_above(model, lambda: 1 + seed % 2)
        for _ in range(4):
            loss = budget.backward(lambda part: loss_of(model, part), pad(rows[:cut]), pad(rows[cut:]), weight="tokens")
            optimizer.step()
            plain.zero_grad()
            (expected := loss_of(plain, pad(rows))).backward()
            plain_optimizer.step()
            torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-5)
    assert "micro-batches of" in str(budget)
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)


def test_a_plain_loop_with_no_weight_is_not_split():
    model = torch.nn.Linear(4, 4)

    def loss_fn(_):
        raise MemoryError

    with TrainingBudget(AMPLE, device="cpu") as budget:
        with pytest.raises(RuntimeError, match="Call `prepare"):
            budget.backward(loss_fn, torch.ones(4, 4))
        budget.prepare(model, torch.optim.SGD(model.parameters()))
        with pytest.raises(MemoryError, match="not split, as no `weight` was given"):
            budget.backward(loss_fn, torch.ones(4, 4))


@pytest.mark.parametrize("trains", ["lora", "all"])
def test_a_real_budget_holds_from_loading_to_saving(folder, tmp_path, device, trains):
    config = transformers.AutoConfig.from_pretrained(folder, intermediate_size=2**13, num_hidden_layers=24)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "large")  # It has 294 MiB.
    script = [sys.executable, Path(__file__).with_name("budgeted_run.py"), tmp_path, device, trains]
    done = subprocess.run(script, capture_output=True, text=True, env=simulated_cuda.environment(shapes_only=True))
    assert done.returncode == 0, done.stderr[-3000:]
    assert 0 < float(done.stdout.splitlines()[-1]) <= 1
    assert "weights are streamed" in done.stderr.rpartition("Within")[2]


def test_a_subclass_that_passes_keywords_on_gets_a_streamed_reference(folder, tmp_path):
    def with_an_option(parent):
        class Mine(parent):
            def __init__(self, *arguments, option=1, **keywords):
                super().__init__(*arguments, **keywords)

        return Mine

    assert streaming_handle(make("DPO", folder, tmp_path, "cpu", AMPLE, subclass=with_an_option).ref_model)


def test_resuming_with_no_complete_checkpoint_says_so(folder, tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1" / "trainer_state.json").write_text('{"global_st')
    with pytest.raises(ValueError, match="has no complete checkpoint"):
        make("Trainer", folder, tmp_path, "cpu", AMPLE).train(True)


def test_the_benchmark_runs(folder, monkeypatch, capsys):
    pytest.importorskip("trl")
    script = Path(__file__).parents[1] / "packages/memory-utils/benchmarks/bench_budgeted.py"
    job = ["SFT", str(folder), True, 2, 8, AMPLE, 2, {}]
    monkeypatch.setattr(sys, "argv", [str(script), "--job", json.dumps(job)])
    runpy.run_path(str(script), run_name="__main__")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["losses"][0] == pytest.approx(math.log(40), rel=0.1)
