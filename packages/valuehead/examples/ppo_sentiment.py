"""PPO teaches distilgpt2 to write positive text. The reward is a sentiment classifier's."""

import argparse
import random

import torch
from transformers import AutoTokenizer, pipeline

from elbowroom.valuehead import (
    AutoModelForCausalLMWithValueHead,
    clipped_policy_loss,
    clipped_value_loss,
    create_reference_model,
    generalized_advantages,
    whiten,
)

# Every prompt has three tokens, so none needs padding. Some are harder to continue positively than others.
OPENINGS = ["The movie was", "This restaurant is", "My day was", "I really love", "I never liked", "The worst part"]
BATCH_SIZE, MINIBATCHES, EPOCHS, NEW_TOKENS, KL_COEF = 32, 2, 2, 12, 0.05


def evaluate(model, ids):
    """Return the log-probability of every new token, and the value of the text before it."""
    logits, _, values = model(ids[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False)
    return logits.log_softmax(-1).gather(-1, ids[:, -NEW_TOKENS:, None]).squeeze(-1), values[:, -NEW_TOKENS:]


def train(policy, tokenizer, reward_fn, steps):
    """Run PPO, and yield every step's mean reward, the explained variance of the returns, and one sample."""
    reference = create_reference_model(policy, num_shared_layers=2)
    groups = [{"params": policy.pretrained_model.parameters()}, {"params": policy.v_head.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.Adam(groups, lr=5e-5)
    for _ in range(steps):  # The policy stays in eval mode, because dropout would move the first ratio away from 1.
        prompts = tokenizer(random.choices(OPENINGS, k=BATCH_SIZE), return_tensors="pt").to(policy.device)
        with torch.no_grad():
            options = {"do_sample": True, "top_k": 0, "pad_token_id": tokenizer.eos_token_id}
            ids = policy.generate(**prompts, max_new_tokens=NEW_TOKENS, **options)
            ids = torch.nn.functional.pad(
                ids, (0, prompts.input_ids.shape[1] + NEW_TOKENS - ids.shape[1]), value=tokenizer.eos_token_id
            )
            is_end = (ids[:, -NEW_TOKENS:] == tokenizer.eos_token_id).long()
            mask = is_end.cumsum(1) - is_end == 0  # This keeps the tokens up to and including the first EOS.
            texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
            scores = reward_fn(texts).to(policy.device)
            old_logprobs, old_values = evaluate(policy, ids)
            rewards = -KL_COEF * (old_logprobs - evaluate(reference, ids)[0])
            rewards[range(BATCH_SIZE), mask.sum(1) - 1] += scores
            advantages, returns = generalized_advantages(rewards, old_values, mask)
            advantages = whiten(advantages, mask)

        for rows in (chunk for _ in range(EPOCHS) for chunk in torch.randperm(BATCH_SIZE).chunk(MINIBATCHES)):
            logprobs, values = evaluate(policy, ids[rows])
            loss = clipped_policy_loss(logprobs, old_logprobs[rows], advantages[rows], mask[rows])
            loss += clipped_value_loss(values, old_values[rows], returns[rows], mask[rows])
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
        yield scores.mean().item(), 1 - ((returns - old_values)[mask].var() / returns[mask].var()).item(), texts[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    name, device = "distilbert/distilgpt2", "cuda" if torch.cuda.is_available() else "cpu"
    start = {"v_head_init_strategy": "normal", "v_head_initializer_range": 1e-4}  # The values start near 0.
    policy = AutoModelForCausalLMWithValueHead.from_pretrained(name, **start).to(device)
    classifier = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def reward_fn(texts):
        """Return the log-odds that each text is positive, scaled to about -1 to 1."""
        results = classifier(texts, batch_size=BATCH_SIZE)
        positive = [top["score"] if top["label"] == "POSITIVE" else 1 - top["score"] for top in results]
        return torch.tensor(positive).logit(1e-6) / 8

    for step, (reward, explained, text) in enumerate(
        train(policy, AutoTokenizer.from_pretrained(name), reward_fn, options.steps)
    ):
        print(f"step {step + 1:2}  reward {reward:+.2f}  variance explained {explained:+.2f}  {text!r}", flush=True)


if __name__ == "__main__":
    main()
