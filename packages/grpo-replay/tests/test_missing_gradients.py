"""A weight that should train and gets no gradient is named, whatever the cause."""

import pytest
import torch
from torch import nn


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if "got no gradient" in record.getMessage()]


class Experts(nn.Module):
    """It always chooses the first of three."""

    def __init__(self, width, is_cut_off):
        super().__init__()
        self.experts, self.is_cut_off = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3)), is_cut_off

    def forward(self, hidden):
        output = self.experts[0](hidden)
        return output.detach() if self.is_cut_off else output


@pytest.mark.parametrize("cause", ["detached", "bypassed"])
def test_weights_that_the_loss_does_not_reach_are_named_once(make_trainer, lora, device, caplog, cause):
    trainer = make_trainer(peft_config=lora, use_cpu=device == "cpu", max_steps=3)
    mlp = trainer.model.get_base_model().model.layers[1].mlp
    if cause == "detached":
        mlp.act_fn.register_forward_hook(lambda _, __, output: output.detach())
    else:
        mlp.gate_proj.forward = mlp.gate_proj.base_layer.forward
    trainer.train()
    (warning,) = warnings_of(caplog)
    assert "2 trainable weights" in warning
    assert "layers.1.mlp.gate_proj.lora_A" in warning


def test_a_step_with_no_loss_is_no_such_case(make_trainer, caplog):
    rewards = iter([[0] * 8, [0, 1] * 4])
    make_trainer(reward=lambda **_: next(rewards)).train()
    assert not warnings_of(caplog)


@pytest.mark.parametrize(("is_cut_off", "trained", "warns"), [(False, 3, False), (False, 1, False), (True, 3, True)])
def test_an_expert_that_was_not_chosen_is_no_such_case(make_trainer, make_model, caplog, is_cut_off, trained, warns):
    model = make_model()
    mlp = model.model.layers[0].mlp = Experts(model.config.hidden_size, is_cut_off)
    mlp.experts[: 3 - trained].requires_grad_(False)
    unchosen = mlp.experts[2].weight.detach().clone()
    make_trainer(model).train()
    assert ["layers.0.mlp.experts.*.weight" in warning for warning in warnings_of(caplog)] == [True] * warns
    assert torch.equal(mlp.experts[2].weight, unchosen)
