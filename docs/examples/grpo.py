"""Teaches a small model to recall a password, with GRPO.

`python grpo.py` starts a tokenkeep of its own, which samples on the CPU. `python grpo.py URL` uses one that is running,
with its key in $TOKENKEEP_TRAINER_KEY. Its engines must serve MODEL, and be able to read this machine's $TMPDIR.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import torch
from local_server import local_server
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from tokenkeep.client import Client, pad

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["apple", "river", "tiger", "cloud", "piano", "lemon", "stone", "eagle", "candle", "garden", "silver", "rocket"]
HELD_OUT = ["orange", "window", "forest", "pencil", "dragon", "butter", "castle", "planet"]
GROUP = 8


def agent(word, base_url, api_key):
    """Any harness that speaks OpenAI's API. It sees only text, and returns the reward."""
    messages = [{"role": "system", "content": "Be brief."}]
    with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}, timeout=300) as http:
        for text in f"The password is {word}.", "What is the password?":
            messages.append({"role": "user", "content": text})
            reply = http.post("/chat/completions", json={"messages": messages, "max_tokens": 6}).raise_for_status()
            messages.append(reply.json()["choices"][0]["message"])
    return float(word in (messages[-1]["content"] or "").lower())


def roll_out(client, words, times):
    """Runs the agent several times for each word. Returns each episode's reward, and each episode's samples."""

    def play(word):
        with client.episode(group=word, sampling={"temperature": 1}) as rollout:
            reward = agent(word, rollout.base_url, rollout.api_key)
            return reward, rollout.finish(reward)

    with ThreadPoolExecutor(16) as pool:
        rewards, episodes = zip(*pool.map(play, [word for word in words for _ in range(times)]), strict=True)
    return torch.tensor(rewards, dtype=torch.float32), episodes


def learn(model, optimizer, rewards, episodes):
    """Takes one step of GRPO. Returns how far the sampled logprobs are from the trainer's own."""
    groups = rewards.view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    # An episode that branched has several samples, which all get its advantage.
    advantages = advantages.flatten().repeat_interleave(torch.tensor([len(samples) for samples in episodes]))
    batch = {name: torch.from_numpy(array) for name, array in pad(chain(*episodes)).items()}
    ids, mask = batch["input_ids"], batch["loss_mask"][:, 1:]
    logits = model(ids, attention_mask=batch["attention_mask"]).logits[:, :-1]
    logprobs = -torch.nn.functional.cross_entropy(logits[mask], ids[:, 1:][mask], reduction="none")
    gap = logprobs - batch["logprobs"][:, 1:][mask]
    loss = -(gap.exp() * advantages.view(-1, 1).expand_as(mask)[mask]).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    return gap.abs().max().item()


def train(client, folder):
    disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5)

    def publish(version):
        model.save_pretrained(folder / "weights")
        client.update_weights(folder / "weights", version)

    def held_out_reward():
        rewards, _ = roll_out(client, HELD_OUT, 4)
        return rewards.mean()

    publish(0)  # the server may have another run's weights
    print(f"held out, before: {held_out_reward():.2f}")
    for step in range(6):
        rewards, episodes = roll_out(client, WORDS[2 * step : 2 * step + 2], GROUP)
        gap = learn(model, optimizer, rewards, episodes)
        publish(step + 1)
        print(f"step {step}: reward {rewards.mean():.2f}, logprobs within {gap:.0e} of the trainer's")
    print(f"held out, after: {held_out_reward():.2f}")


if __name__ == "__main__":
    with TemporaryDirectory() as path, Client(sys.argv[1]) if sys.argv[1:] else local_server(MODEL) as client:
        train(client, Path(path))
