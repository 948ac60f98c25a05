"""An agent's rollouts for slime: `--custom-generate-function-path slime_generate.generate`.

Set $TOKENKEEP_URL to a tokenkeep in front of slime's router, and $TOKENKEEP_TRAINER_KEY to its trainer's key.
"""

import asyncio
import os

from openai import AsyncOpenAI
from slime.rollout.sglang_rollout import GenerateState
from slime.utils.types import Sample

from tokenkeep.client import AsyncClient

client = AsyncClient(os.environ["TOKENKEEP_URL"])
openai = AsyncOpenAI(api_key="each episode has its own")


async def run_agent(sample, base_url, api_key):
    """Put your own harness here. This one rewards a model that recalls the label in its second turn."""
    chat, messages = openai.with_options(base_url=base_url, api_key=api_key).chat.completions, []
    for text in sample.prompt, "What is the password?":
        messages.append({"role": "user", "content": text})
        reply = await chat.create(model="policy", messages=messages)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content or ""})
    return float(sample.label in messages[-1]["content"].lower())


async def generate(args, sample, sampling_params):
    state = GenerateState(args)
    sampling = {name: sampling_params[name] for name in ("temperature", "top_p", "top_k")}
    sampling["max_tokens"] = sampling_params["max_new_tokens"]
    async with client.episode(group=str(sample.group_index), sampling=sampling) as rollout:
        agent = asyncio.create_task(run_agent(sample, rollout.base_url, rollout.api_key))
        # slime sets this flag, and then aborts on the engines until they are idle. A harness that retries would keep
        # them busy for ever. Leaving the block finishes the episode, which ends its calls and refuses new ones.
        try:
            while not (agent.done() or state.aborted):
                await asyncio.wait([agent], timeout=0.1)
        finally:
            agent.cancel()
            await asyncio.gather(agent, return_exceptions=True)
        if state.aborted:
            sample.status = Sample.Status.ABORTED
            return sample
        samples = await rollout.finish(agent.result())

    kept = max(samples, key=lambda each: each.loss_mask.sum())  # if the harness branched
    row = kept.split()
    sample.tokens = row["prompt_ids"] + row["completion_ids"]
    sample.response = state.tokenizer.decode(row["completion_ids"])
    sample.response_length = len(row["completion_ids"])
    sample.loss_mask = row["loss_mask"]
    sample.rollout_log_probs = row["logprobs"]
    sample.weight_versions = [version for version in dict.fromkeys(row["weight_version"]) if version]
    sample.reward = kept.reward
    is_cut = kept.turns[-1]["finish_reason"] == "length"
    sample.status = Sample.Status.TRUNCATED if is_cut else Sample.Status.COMPLETED
    return sample
