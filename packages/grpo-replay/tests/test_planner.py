"""The planner's choices, on numbers alone. tests_integration holds its predictions to real runs."""

import random
import re
from dataclasses import replace

import pytest
import torch

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.memory.facts import Facts, read_facts
from elbowroom.grpo_replay.memory.planner import Choices, Workload, make_plan
from elbowroom.grpo_replay.model.hardware import Hardware

GIB = 2**30
SEVEN_B = Facts(
    **{"frozen_bytes": 13 * GIB, "fp8_frozen_bytes": 7 * GIB, "trainable_bytes": GIB // 8, "is_adapted": True},
    **{"head_bytes": GIB // 4, "table_bytes": GIB // 4, "largest_bytes": GIB // 12, "can_stream": True},
    **{"layers": 32, "width": 4096, "inner_width": 11008, "cache_width": 2048, "vocabulary": 32000},
    **{"context": None, "longest_shared": None},
)


def plan(budget, work=None, **options):
    return make_plan(work or Workload(SEVEN_B, 256, 256, 4, 2, 0, True), GRPOConfig(memory_budget=budget, **options))


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_a_refusal_names_a_budget_that_does(seed):
    chance = random.Random(seed)
    facts = replace(SEVEN_B, longest_shared=chance.choice([None, 0]))
    shape = chance.randint(1, 4000), chance.randint(1, 2000), chance.randint(1, 9), chance.choice([2, 4])
    work = Workload(facts, *shape, GIB // 2, seed % 2)
    with pytest.raises(ValueError, match="does not fit") as refusal:
        plan("1MiB", work)
    least = plan(re.search(r"would do is (\S+)\.$", str(refusal.value))[1], work).budget
    with pytest.raises(ValueError, match="does not fit"):
        plan(least * 0.98, work)
    for budget in (least, *(int(least * chance.uniform(1, 30)) for _ in range(5))):
        assert plan(budget, work).peak <= budget


def test_savings_come_only_as_they_are_needed_and_fp8_is_only_suggested():
    assert plan("200GiB").choices == Choices(8, 32, False, False, None)
    assert plan("18GiB").choices.weight_budget is None
    assert plan("18GiB").choices != plan("200GiB").choices
    assert plan("12GiB").choices.weight_budget < 12 * GIB
    assert ("`fp8`" in plan("12GiB").advice, plan("200GiB").advice) == (True, "")


def test_what_is_set_by_hand_stays():
    options = {"micro_batch_size": 3, "rollout_batch_size": 5, "activation_checkpointing": False}
    options |= {"offload_activations": True, "weight_budget": "2GiB"}
    assert plan("200GiB", **options).choices == Choices(3, 5, False, True, 2 * GIB)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_facts_from_a_folder_are_those_of_the_loaded_model(make_model, make_trainer, lora, tmp_path, kind):
    make_model(kind).save_pretrained(tmp_path / kind)
    facts = read_facts(tmp_path / kind, GRPOConfig(), Hardware(torch.device("cpu"), None), lora, None)
    weights = list(make_trainer(tmp_path / kind, peft_config=lora).model.parameters())
    sizes = [sum(each.nbytes for each in weights if each.requires_grad == trains) for trains in (False, True)]
    assert [facts.frozen_bytes, facts.trainable_bytes] == sizes
