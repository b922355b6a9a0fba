"""`elbowroom-grpo plan` for another machine, from a config alone."""

import json
import re

import pytest
import transformers

from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.config.cards import find_card

GIB = 2**30
WEIGHTS = 8_190_735_360  # This is Qwen3-8B's count.


@pytest.fixture
def plan(tmp_path, capsys):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**shape, dtype="bfloat16", architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)

    def run(flags, status=0):
        assert main(["plan", "--model", str(tmp_path), *flags.split()]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


def test_lora_is_planned_in_the_cards_precision(plan):
    found = plan("--gpu rtx4090 --lora-r 16 --json")
    assert found["device"]["parts"]["frozen weights"] == 2 * WEIGHTS
    assert found["device"]["bytes"] < found["budget_bytes"] == 23.5 * GIB
    assert (found["strategy"]["weight_budget"], found["disk"]["bytes"]) == (None, 0)
    # A token reads 15 GB of weights from a memory that gives 1 TB/s at best.
    rollout = found["step_time"]["phases"]["rollout"]
    assert (rollout["bound_by"], found["step_time"]["is_estimate"]) == ("GPU memory bandwidth", True)
    assert 1 < rollout["seconds"] / (found["completion_tokens"] * 0.015) < 3


def test_a_card_with_no_bf16_waits_for_its_link_unless_it_drafts(plan):
    found, drafting = (plan(f"--gpu t4 --lora-r 16 --json {flag}") for flag in ("--speculative-tokens 0", ""))
    assert found["strategy"]["weight_budget"] < 14.5 * GIB
    assert found["step_time"]["bound_by"] == "the PCIe link"
    # It holds float32, and the link carries the checkpoint's bf16.
    assert 1 < found["step_time"]["seconds"] / (found["completion_tokens"] * (2 * WEIGHTS - 7 * GIB) / 12e9) < 2
    assert drafting["strategy"]["draft_bits"] == 8
    assert drafting["step_time"]["seconds"] < 0.8 * found["step_time"]["seconds"]


def test_all_weights_go_to_the_host_and_then_to_disk(plan):
    roomy, short = (plan(f"--gpu 24GiB --host-memory {size} --json") for size in ("256GiB", "32GiB"))
    assert roomy["host"]["parts"]["optimiser state"] == short["disk"]["parts"]["optimiser state"] == 8 * WEIGHTS
    assert roomy["host"]["parts"]["gradients"] == 4 * WEIGHTS
    assert (roomy["disk"]["bytes"], roomy["checkpoint_bytes"]) == (0, 12 * WEIGHTS)
    assert short["host"]["bytes"] <= 32 * GIB
    assert short["step_time"]["seconds"] > 2 * roomy["step_time"]["seconds"]


def test_the_text_has_each_tier_and_marks_the_time_as_an_estimate(plan):
    text = plan("--gpu rtx4090 --host-memory 96GiB --prompt-length 100 --max-completion-length 50")
    assert text.startswith("For 8 completions of 50 tokens, after prompts of 100, on rtx4090.")
    assert re.search(
        r"peak .*Host memory:.*Disk:.*an estimate that no card has checked.*total .* s, bound by", text, re.S
    )


def test_a_run_that_does_not_fit_says_what_would(plan):
    found = plan("--gpu 2GiB --json", status=2)
    assert not found["fits"]
    assert plan(f"--gpu h100 --memory-budget {found['smallest_budget_bytes']} --json")["fits"]
    assert "of host memory, and there is 1.00GiB" in plan("--gpu h100 --lora-r 8 --host-memory 1GiB", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu rtx9", "or one of t4, "),
        ("--gpu a100", "a100-40gb, a100-80gb"),
        ("--gpu h100 --use-cpu", "not both"),
        ("--host-memory lots", "--host-memory"),
        ("--prompt-length 0", "at least 1"),
    ],
)
def test_bad_flags_are_named(plan, flags, message):
    assert message in plan(flags, status=2)


@pytest.mark.parametrize("text", ["RTX 4090", "NVIDIA GeForce RTX 4090", "4090", "rtx-4090"])
def test_a_card_is_found_as_people_write_it(text):
    assert find_card(text).name == "rtx4090"


def test_streamed_weights_that_the_page_cache_cannot_hold_wait_for_the_disk(plan):
    roomy, short = (plan(f"--gpu 8GiB --lora-r 16 --host-memory {size} --json") for size in ("64GiB", "6GiB"))
    assert roomy["host"]["parts"]["page cache"] == 2 * WEIGHTS - roomy["strategy"]["weight_budget"]
    assert (roomy["step_time"]["bound_by"], short["step_time"]["bound_by"]) == ("the PCIe link", "the disk")


def test_a_colocated_vllm_has_its_share_of_the_card_unless_it_sleeps(plan):
    run = "--gpu rtx4090 --lora-r 16 --use-vllm --vllm-gpu-memory-utilization 0.75"
    awake, asleep = (plan(f"{run} --json {flag}") for flag in ("", "--vllm-enable-sleep-mode"))
    assert awake["device"]["parts"]["vLLM"] == 0.75 * 23.5 * GIB
    assert max(awake["device"]["bytes"], asleep["device"]["bytes"]) <= 23.5 * GIB
    assert asleep["strategy"]["weight_budget"] > awake["strategy"]["weight_budget"]
    assert asleep["host"]["parts"]["sleeping vLLM's weights"] == 2 * WEIGHTS
    refusal = plan(f"{run} --memory-budget 16GiB", status=2)
    assert "Lower `vllm_gpu_memory_utilization`, or set `vllm_enable_sleep_mode`" in refusal
