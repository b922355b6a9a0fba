"""A tiny model that calls tools. One token of its vocabulary is a whole call, and a bias makes those likely."""

import json
import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<pad>", "<|im_end|>", "<|im_start|>", "<unk>"]
END = 1
TEMPLATE = (
    "{% if tools %}<|im_start|>tools:{% for t in tools %} {{ t.function.name }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = [call("add", a=1, b=2), call("add", a=30, b=4), call("add", a=5), call("missing"), "<tool_call>{</tool_call>"]
VOCABULARY = [*SPECIAL, *CALLS, *string.printable]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


class Counter:
    """An environment whose rollouts get one of two prompts, or none."""

    def reset(self, number=0, **_):
        self.total = 0
        return [None, " go", " start"][number % 3]

    def add(self, a: int, b: int) -> int:
        """Add two numbers to the total.

        Args:
            a: One number.
            b: Another.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total / 40


def make_tokenizer(template=TEMPLATE, special=(), added=(), letters=""):
    vocabulary = {token: n for n, token in enumerate([*VOCABULARY, *letters])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([*SPECIAL, *special])
    backend.add_tokens(list(added))
    names = {"pad_token": "<pad>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def make_model(context=512):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": END, "eos_token_id": END}
    config = transformers.PhiConfig(**sizes, **tokens, max_position_embeddings=context, initializer_range=0.15)
    model = transformers.PhiForCausalLM(config).eval()
    model.lm_head.bias.data[: len(SPECIAL) + len(CALLS)] = torch.tensor([-99, 5.3, -99, -99, 5, 5, 3, 3, 2])
    return model


def save(folder, template=TEMPLATE, context=512):
    make_model(context).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def rows(count=6):
    return [{"prompt": [{"role": "user", "content": f"{n}?"}], "number": n} for n in range(count)]


def last_result(completions, **_):
    results = ([m["content"] for m in completion if m["role"] == "tool"] for completion in completions)
    return [len(texts) / 4 + (len(texts[-1]) % 3 if texts else 0) for texts in results]
