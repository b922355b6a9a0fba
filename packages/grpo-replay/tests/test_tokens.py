"""A model reads the tokens that it was trained on, and stops and samples as it is saved."""

import pytest
import torch
import transformers
from tokenizers import processors

from elbowroom.grpo_replay.data.prompts import PromptCodec
from elbowroom.grpo_replay.rewards import numeric_answer

EOS, TURN, BOS = 1, 2, 3
QUESTION = [{"role": "user", "content": "hi"}]


def with_special_tokens(tokenizer, template):
    tokens = [("<unk>", BOS), ("<eos>", EOS)]
    tokenizer.bos_token = "<unk>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=tokens)
    return tokenizer


def read(tokenizer, prompt, **options):
    return tokenizer.decode(PromptCodec(tokenizer, options, None).encode({"prompt": prompt}).token_ids)


@pytest.mark.parametrize("template", ["<unk> $A", "<unk> $A <eos>"])
def test_a_prompt_has_one_bos_and_no_eos(tokenizer, template):
    tokenizer = with_special_tokens(tokenizer, template)
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    rendered = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    assert read(tokenizer, QUESTION) == read(tokenizer, rendered) == "<unk>u:hi<turn>\na:"
    assert read(tokenizer, "hi") == "<unk>hi"


@pytest.mark.parametrize(
    ("start", "options", "ending"),
    [
        ("so ", {}, "a:so "),
        ("so", {"continue_final_message": True}, "a:so"),
        ("", {"opening": "x"}, "a:x"),
        ("so", {"continue_final_message": False}, "a:so<turn>\na:"),
    ],
)
def test_a_started_answer_stays_open(tokenizer, start, options, ending):
    assert read(tokenizer, [*QUESTION, {"role": "assistant", "content": start}], **options) == "u:hi<turn>\n" + ending


@pytest.mark.parametrize("content", ["hi", [{"type": "text", "text": "hi"}]])
@pytest.mark.parametrize("printing", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_content_reaches_a_template_in_the_form_that_it_prints(tokenizer, content, printing):
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", printing)
    assert read(tokenizer, [{"role": "user", "content": content}]) == "u:hi<turn>\na:"


@pytest.mark.parametrize(("completion", "reward"), [("try 42", 0), ("hm</think>42", 1)])
def test_thinking_that_the_prompt_opened_is_no_answer(tokenizer, completion, reward):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    codec = PromptCodec(tokenizer, {"opening": "<think>\n"}, None)
    decoded = codec.decode(codec.encode({"prompt": QUESTION}), tokenizer(completion)["input_ids"])
    assert numeric_answer([decoded], answer=[42]) == [reward]


@pytest.mark.parametrize("is_rendered", [False, True])
@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_saved_model_stops_where_its_rollouts_did(
    make_trainer, model_folder, lora, tmp_path, caplog, is_rendered, is_adapter
):
    rows = [{"prompt": "u:hi<turn>\na:" if is_rendered else QUESTION}] * 2
    make_trainer(model_folder, rows=rows, peft_config=lora if is_adapter else None).save_model()
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run").eos_token_id == [EOS, TURN]
    assert ("eos_token_id=[1, 2]" in caplog.text) == is_adapter  # peft does not read that file.
    if not is_adapter:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
        output = model.generate(torch.tensor([[5]]), max_new_tokens=9, sequence_bias=[[[TURN], 99.0]])
        assert output.tolist() == [[5, TURN]]


@pytest.mark.parametrize("setting", ["suppress_tokens", "bad_words_ids", "begin_suppress_tokens"])
def test_tokens_that_the_model_rules_out_are_never_sampled(make_trainer, make_model, device, setting):
    model, banned, sampled = make_model(), list(range(4, 40)), []
    setattr(model.generation_config, setting, [[each] for each in banned] if setting == "bad_words_ids" else banned)

    def reward(completion_ids):
        sampled.extend(completion_ids)
        return [len(ids) for ids in completion_ids]

    make_trainer(model, reward, use_cpu=device == "cpu").train()
    assert {ids[0] for ids in sampled}.isdisjoint(banned)
    assert {token for ids in sampled for token in ids}.isdisjoint(banned) == (setting != "begin_suppress_tokens")


@pytest.mark.parametrize(
    ("kind", "template", "padding"),
    [("llama", "<unk> $A", 0), ("llama", "<unk> $A <eos>", None), ("bert", "<unk> $A <eos>", 0)],
)
def test_a_reward_model_reads_its_own_special_tokens(
    make_trainer, make_model, tokenizer, column, tmp_path, kind, template, padding
):
    judge = make_model(kind, transformers.AutoModelForSequenceClassification, num_labels=1, pad_token_id=padding)
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    (
        own := with_special_tokens(transformers.AutoTokenizer.from_pretrained(tmp_path / "judge"), template)
    ).save_pretrained(tmp_path / "judge")

    def alone(prompts, completions):
        rows = [own(prompt + completion)["input_ids"] for prompt, completion in zip(prompts, completions, strict=True)]
        assert {row[0] for row in rows} == {BOS}
        return [judge(torch.tensor([row])).logits.item() for row in rows]

    (trainer := make_trainer(reward=[str(tmp_path / "judge"), alone])).train()
    assert column(trainer, "rewards/judge/mean") == pytest.approx(column(trainer, "rewards/alone/mean"), abs=1e-5)
