"""Tiny vision models of each supported family, with their processors, and rows with pictures."""

import random
import string
import zlib

import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from elbowroom.grpo_replay.data.image_reader import without_video

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3")
MORE_FAMILIES = ("smolvlm", "qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe")
SPECIAL = ["<pad>", "<end_of_utterance>", "<unk>", "<image>", "<|vision_start|>", "<|vision_end|>", "<video>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" ?:\n"]
END, IMAGE, START, STOP, VIDEO = 1, 3, 4, 5, 6


def _template(image):
    return (
        "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for b in m.content %}{{ '" + image + "' if 'image' in b or b.type == 'image' else b.text }}{% endfor %}"
        "{% endif %}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


def make_processor(family, vocabulary=VOCABULARY):
    backend = Tokenizer(models.WordLevel({token: n for n, token in enumerate(vocabulary)}, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    names = {
        "image_token": "<image>",
        "video_token": "<video>",
        "boi_token": SPECIAL[START],
        "eoi_token": SPECIAL[STOP],
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token=SPECIAL[END],
        unk_token="<unk>",
        padding_side="left",
        extra_special_tokens=names,
    )
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, _template(SPECIAL[START]), image_seq_length=4)
    if family in ("idefics3", "smolvlm"):
        images = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    name = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(family, "Qwen3VLProcessor")
    template = _template("<|vision_start|><image><|vision_end|>")
    return without_video(getattr(transformers, name))(images, tokenizer, chat_template=template)


def make_model(family, vocabulary=VOCABULARY):
    ids = {"pad_token_id": 0, "bos_token_id": END, "eos_token_id": END}
    text = {"vocab_size": len(vocabulary), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2} | ids
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
    vision, options = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}, {"image_token_id": IMAGE}
    if family.startswith("qwen"):
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
        vision |= {"deepstack_visual_indexes": [0]} if "3_vl" in family else {}
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]} if family == "qwen2_5_vl" else {}
        vision = (
            {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": 32, "patch_size": 4}
            if family == "qwen2_vl"
            else vision
        )
        rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        text |= {"rope_parameters": rope}
        options |= {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": STOP}
    else:
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    if family.startswith("qwen3_5"):
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    if family.endswith("moe"):
        text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.0}
        text |= {"shared_expert_intermediate_size": 8} if "3_5" in family else {}
    if family == "gemma3":
        text |= {
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 8,
        }
        vision |= {"vision_use_head": False}
        options = {
            "image_token_index": IMAGE,
            "boi_token_index": START,
            "eoi_token_index": STOP,
            "mm_tokens_per_image": 4,
        }
    if family in ("idefics3", "smolvlm"):
        text, options = text | {"model_type": "llama"}, options | {"scale_factor": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **options)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        is_scale = "norm" in name and name.endswith("weight") and weight.data.mean() == 1
        weight.data.copy_(is_scale + 0.2 * noise)
    model.generation_config.update(**ids)
    return model


def save(family, folder):
    make_model(family).save_pretrained(folder)
    make_processor(family).save_pretrained(folder)
    return str(folder)


def picture(seed):
    rng = random.Random(seed)
    size = rng.choice([(32, 16), (16, 24), (24, 32), (9, 13)])
    return Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))


def rows(count=4, most_images=1):
    """With `most_images` of 2, the rows have one, two and no pictures in turn."""
    chats = [[{"role": "user", "content": f"{'x' * (n % 3)}what {n}?"}] for n in range(count)]
    counts = [(n + 1) % 3 if most_images > 1 else 1 for n in range(count)]
    return [{"prompt": chats[n], "images": [picture(10 * n + k) for k in range(counts[n])]} for n in range(count)]


def plain_inputs(processor, row):
    """What transformers alone makes of a row."""
    blocks = [{"type": "image", "image": image} for image in row["images"]]
    chat = [{"role": "user", "content": [*blocks, {"type": "text", "text": row["prompt"][0]["content"]}]}]
    return processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def plain_logps(model, inputs, token_ids):
    """The independent reference: one sequence with its pixels, through the model's own forward."""
    added, inputs = torch.tensor([token_ids]), dict(inputs)
    tails = {
        "input_ids": added,
        "attention_mask": added * 0 + 1,
        "token_type_ids": added * 0,
        "mm_token_type_ids": added * 0,
    }
    inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
    logits = model(**{name: value.to(model.device) for name, value in inputs.items()}, use_cache=False).logits
    return logits[0, -len(token_ids) - 1 : -1].float().log_softmax(-1).cpu().gather(1, added.T)[:, 0]
