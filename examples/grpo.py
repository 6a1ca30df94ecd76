"""Teaches a model to answer briefly, by GRPO. TRL trains in float32, and mirgemm makes the rollouts on the same GPU.

pip install trl && HF_HUB_DISABLE_TELEMETRY=1 python examples/grpo.py
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from mirgemm import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--max-tokens", type=int, default=32)
parser.add_argument("--quantize", help="the rollouts' format, such as fp8 (default: BF16)")
parser.add_argument("--out", default="grpo-out")
args = parser.parse_args()

COUNTRIES = ["France", "Japan", "Egypt", "Peru", "Kenya", "Norway", "India", "Canada"]
questions = [[{"role": "user", "content": f"What is the capital of {name}? Tell me."}] for name in COUNTRIES]

llm = LLM(args.model, quantize=args.quantize, max_model_len=256, logprobs_mode="processed_logprobs", seed=0)
llm.sleep(level=2)  # the trainer will bring the weights


def rollouts(prompts: list, trainer: GRPOTrainer) -> dict[str, list]:
    """TRL repeats each prompt once for every sample that it wants."""
    llm.wake_up(tags=["weights"])
    llm.update_weights(trainer.model.named_parameters())
    llm.wake_up(tags=["kv_cache"])
    params = SamplingParams(max_tokens=args.max_tokens, temperature=trainer.temperature, logprobs=0)
    answers = llm.chat(prompts, params, use_tqdm=False)
    llm.sleep(level=2)
    return {
        "prompt_ids": [answer.prompt_token_ids for answer in answers],
        "completion_ids": [answer.token_ids for answer in answers],
        "logprobs": [answer.logprobs for answer in answers],
    }


def brevity(completions: list, **_: object) -> list[float]:
    return [-len(messages[0]["content"]) / 100 for messages in completions]


config = GRPOConfig(
    args.out,
    max_steps=args.steps,
    num_generations=8,
    per_device_train_batch_size=8,
    max_completion_length=args.max_tokens,
    learning_rate=2e-5,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
    model_init_kwargs={"dtype": "float32"},
)
dataset = Dataset.from_dict({"prompt": questions})
trainer = GRPOTrainer(args.model, brevity, config, dataset, rollout_func=rollouts)
trainer.train()
