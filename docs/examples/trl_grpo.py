"""TRL's GRPOTrainer on an agent's rollouts: `python trl_grpo.py URL`, with the key in $TOKENKEEP_TRAINER_KEY."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from datasets import Dataset
from openai import OpenAI
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tokenkeep.client import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["apple", "river", "tiger", "cloud", "piano", "lemon", "stone", "eagle"]

client = Client(sys.argv[1])


def run_agent(word, base_url, api_key):
    """Put your own harness here. This one rewards a model that recalls a word in its second turn."""
    messages = [{"role": "system", "content": "Be brief."}]
    with OpenAI(base_url=base_url, api_key=api_key) as openai:
        for text in f"The password is {word}.", "What is the password?":
            messages.append({"role": "user", "content": text})
            reply = openai.chat.completions.create(model=MODEL, messages=messages, max_tokens=6)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content or ""})
    return float(word in messages[-1]["content"].lower())


def rollout_func(prompts, trainer):
    """TRL has repeated each prompt `num_generations` times, and takes one row for each."""

    def play(prompt):
        with client.episode(group=prompt, sampling={"temperature": trainer.args.temperature}) as rollout:
            samples = rollout.finish(run_agent(prompt, rollout.base_url, rollout.api_key))
        sample = max(samples, key=lambda each: each.loss_mask.sum())  # if the harness branched
        return sample.split() | {"reward": sample.reward}

    with ThreadPoolExecutor(len(prompts)) as pool:
        rows = list(pool.map(play, prompts))
    columns = {key: [row[key] for row in rows] for key in ("prompt_ids", "completion_ids", "logprobs", "reward")}
    return columns | {"env_mask": [row["loss_mask"] for row in rows]}


def episode_reward(reward, **_):
    return reward


class ServeWeights(TrainerCallback):
    """TRL sends its weights only to vLLM. The engines must be able to read `output_dir`."""

    def on_step_end(self, args, state, control, **_):
        folder = Path(args.output_dir, "served").resolve()
        trainer.save_model(str(folder))
        if state.is_world_process_zero:
            client.update_weights(folder, weight_version=state.global_step)
        trainer.accelerator.wait_for_everyone()

    on_train_begin = on_step_end  # the server may have another run's weights


config = GRPOConfig(
    output_dir="trl-grpo",
    max_steps=3,
    per_device_train_batch_size=16,
    num_generations=8,
    learning_rate=5e-5,
    lr_scheduler_type="constant",
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
)
trainer = GRPOTrainer(
    model=MODEL,
    args=config,
    train_dataset=Dataset.from_dict({"prompt": WORDS}),
    rollout_func=rollout_func,
    reward_funcs=episode_reward,
    callbacks=[ServeWeights()],
)
trainer.train()
