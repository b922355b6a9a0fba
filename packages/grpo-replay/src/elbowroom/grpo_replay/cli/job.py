"""`Job`: the command line's options for the model, the data and the rewards."""

from dataclasses import dataclass
from typing import Any

from ..config.options import option, options_of


@dataclass
class Job:
    """The options for what the Python API takes as objects. They have TRL's command-line names where those exist.

    Args:
        model_name_or_path: A hub name or a folder.
        model_revision: The model's branch, tag or commit.
        dtype: The dtype to load the weights in.
        attn_implementation: transformers' attention implementation, used where prompts are not shared.
        chat_template: A Jinja template to use in place of the tokenizer's. It is saved with the model.
        load_in_4bit: Quantize the base to 4 bits with bitsandbytes, and train LoRA on it.
        load_in_8bit: The same in 8 bits.
        bnb_4bit_quant_type: The 4-bit format.
        use_bnb_nested_quant: Quantize the 4-bit weights' scales too.
        reward_funcs: exact_match, numeric_answer, 'regex_format(pattern="...")', 'length(target=N)', module.function,
            file.py:function, or model:NAME for a reward model.
        reward_model_name_or_path: A reward model, which comes before the other rewards.
        tools: Functions that the model may call, each as module.function or file.py:function.
        environment_factory: An environment's class, as module.Class, file.py:Class or 'file.py:Class(size=3)'. Give
            several as NAME=file.py:Class, for the data's `environment` column to choose from.
        rollout_func: A function that makes the rollouts, as module.function or file.py:function.
        dataset_name: A .jsonl, .json, .csv, .tsv or .parquet file, a folder or a hub name.
        dataset_config: The hub data set's configuration.
        dataset_train_split: The split to train on.
        dataset_test_split: The split to evaluate on.
        eval_dataset_name: Held-out data, in the same forms. Evaluated at the end.
        prompt_column: The column with the prompt. By default it is prompt, or else messages.
        image_column: The column with the path of an image, or a list of paths, from the data's folder. Implies as_chat.
        as_chat: Send each text prompt as a user's message, through the chat template.
        system_prompt: A system message for chats that have none. Implies as_chat.
        use_peft: Train a LoRA adapter. By default it is on if a lora option or quantization is given.
        lora_r: LoRA's rank.
        lora_alpha: LoRA's scale, times its rank.
        lora_dropout: Dropout on LoRA's input.
        lora_target_modules: The layers to adapt. By default they are all-linear.
        lora_target_parameters: The weights to adapt that are in no linear layer, such as stacked experts.
        lora_modules_to_save: The modules to train whole, beside the adapter.
        use_rslora: Scale LoRA by the square root of its rank.
        use_dora: Train DoRA, which also learns each output's magnitude.
    """

    model_name_or_path: str | None = None
    model_revision: str | None = None
    dtype: str | None = option(None, choices=("auto", "bfloat16", "float16", "float32"))
    attn_implementation: str | None = None
    chat_template: str | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_type: str = option("nf4", choices=("nf4", "fp4"))
    use_bnb_nested_quant: bool = False
    reward_funcs: list[Any] | None = None
    reward_model_name_or_path: str | None = None
    tools: list[Any] | None = None
    environment_factory: list[Any] | None = None
    rollout_func: str | None = None
    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    eval_dataset_name: str | None = None
    prompt_column: str | None = None
    image_column: str | None = None
    as_chat: bool = False
    system_prompt: str | None = None
    use_peft: bool | None = None
    lora_r: int = option(16, at_least=1)
    lora_alpha: float = option(32, above=0)
    lora_dropout: float = option(0.0, at_least=0, at_most=1)
    lora_target_modules: list[str] | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    use_rslora: bool = False
    use_dora: bool = False


JOB_OPTIONS = options_of(Job)
