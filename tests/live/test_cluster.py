"""Two servers on one PostgreSQL, behind nginx as the manual sets it up, over the real SGLang."""

import os
import re
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import torch
from benchmarks.postgres import Postgres
from transformers import AutoModelForCausalLM

from live.conftest import INCREMENTAL
from support.docs import Reader, live_blocks
from support.processes import LOOPBACK, Server, background, eventually, free_port, serving, status_of, wait_until_up
from tokenkeep_frontend.settings import DEFAULT_MODEL

KEY = "trainer-secret"
TOKENS = 48
SAMPLING = {"temperature": 0, "ignore_eos": True, "max_tokens": TOKENS}
QUESTIONS = [f"Tell me a long story about {subject}." for subject in ("a fox", "the sea", "a clock", "two bakers")]


def replaced(text, changes):
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


@contextmanager
def nginx(servers, folder):
    (config,) = live_blocks("guides/deploy.md", "Put a balancer in front")
    port = free_port()
    files = [f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")]
    changes = {f"HOST_{number}:8000": each.url.removeprefix("http://") for number, each in enumerate(servers, 1)}
    changes |= {"listen 8000": f"listen 127.0.0.1:{port}", "http {": f"http {{ access_log off; {' '.join(files)}"}
    (folder / "nginx.conf").write_text(replaced(config, changes))
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    command = [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off; pid nginx.pid;"]
    url = f"http://127.0.0.1:{port}"
    with background(command) as process:
        wait_until_up(process, lambda: status_of(f"{url}/health") == 200)
        yield url


@contextmanager
def host_of_the_guide(router, database):
    (script,) = live_blocks("guides/deploy.md", "Start tokenkeep on each host")
    url = f"http://127.0.0.1:{(port := free_port())}"
    changes = {
        "postgresql://tokenkeep:PASSWORD@DATABASE_HOST/runs": shlex.quote(database),
        "http://ROUTER:30000": router,
        "tokenkeep serve": f"{Path(sys.executable).parent}/tokenkeep serve",
        "--host 0.0.0.0": f"--host 127.0.0.1 --port {port}",
        "--workers 4": "--workers 2",
    }
    with background(["bash", "-euc", replaced(script, changes)]) as process:
        wait_until_up(process, lambda: status_of(f"{url}/health") == 200)
        yield Server(process, url)


class Cluster:
    def __init__(self, engine, servers, url, trainer):
        self.engine, self.servers, self.url, self.trainer = engine, servers, url, trainer

    def running(self):
        return httpx.get(f"{self.engine}/v1/loads", **LOOPBACK).json()["loads"][0]["num_running_reqs"]

    def server_of(self, request_id):
        """Which of the two logged it."""
        return eventually(lambda: next((each for each in self.servers if f"id={request_id} " in each.log()), None))

    def other(self, server):
        return self.servers[1 - self.servers.index(server)]


class Agent:
    """OpenAI's SDK with its default retries, in an episode of its own."""

    def __init__(self, cluster, *, stream):
        opened = cluster.trainer.post("/episodes", json={"sampling": SAMPLING}).raise_for_status().json()
        self.cluster, self.stream, self.path = cluster, stream, f"/episodes/{opened['id']}"
        self.messages, self.replies, self.servers, self.attempts, self.chunks = [], [], [], [], 0
        http = httpx.Client(timeout=300, event_hooks={"response": [self.attempts.append]}, **LOOPBACK)
        self.sdk = openai.OpenAI(base_url=f"{cluster.url}{self.path}/v1", api_key=opened["api_key"], http_client=http)

    def ask(self, question):
        self.messages.append({"role": "user", "content": question})
        try:
            text, ids = self._reply()
        except (httpx.RemoteProtocolError, openai.APIConnectionError):
            assert self.stream  # the SDK leaves a stream that has begun to its caller
            text, ids = self._reply()
        self.messages.append({"role": "assistant", "content": text})
        self.replies.append(ids)
        self.servers.append(self.cluster.server_of(self.attempts[-1].headers["x-request-id"]))

    def finish(self):
        self.sdk.close()
        return self.cluster.trainer.post(f"{self.path}/finish", json={"reward": 1}).raise_for_status().json()

    def _reply(self):
        # The trainer's sampling overrides this temperature.
        fields = {"model": DEFAULT_MODEL, "temperature": 0.7, "extra_body": {"return_token_ids": True}}
        reply = self.sdk.chat.completions.create(messages=self.messages, stream=self.stream, **fields)
        if not self.stream:
            return reply.choices[0].message.content, reply.choices[0].token_ids
        text, ids = "", []
        for chunk in reply:
            self.chunks += 1
            text += chunk.choices[0].delta.content or ""
            ids += getattr(chunk.choices[0], "token_ids", [])
        return text, ids

    def assert_one_exact_sample(self, network):
        """It trains what the agent received and nothing else, with the logprobs of an independent forward pass."""
        (sample,) = self.finish()["samples"]
        ids, turns = sample["input_ids"], sample["turns"]
        assert [ids[slice(*turn["tokens"])] for turn in turns] == self.replies
        assert all(turn["sampling"]["temperature"] == 0 and turn["finish_reason"] == "length" for turn in turns)
        trained = [place for place, loss in enumerate(sample["loss_mask"]) if loss]
        assert trained == [place for turn in turns for place in range(*turn["tokens"])]
        rows = network(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
        wanted = [rows[place - 1, ids[place]].item() for place in trained]
        assert [sample["logprobs"][place] for place in trained] == pytest.approx(wanted, abs=1e-3)
        return sample


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as started:
        yield started


@pytest.fixture(scope="module")
def network():
    return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


@pytest.fixture
def cluster(smol_engine, postgres, tmp_path):
    flags = ["--backend", smol_engine, "--episodes", postgres.new_database(), "--trainer-key", KEY]
    headers = {"authorization": f"Bearer {KEY}"}
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:  # both make the schema
            servers = list(pool.map(stack.enter_context, [serving(*flags), serving(*flags)]))
        for server in servers:
            server.http.headers.update(headers)
            eventually(lambda server=server: status_of(f"{server.url}/health") == 200)
        url = stack.enter_context(nginx(servers, tmp_path))
        trainer = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=300, **LOOPBACK))
        yield Cluster(smol_engine, servers, url, trainer)


def test_the_guide_to_deploying(smol_engine, routing, postgres, engine, tokens, tmp_path):
    (launch,) = live_blocks("guides/deploy.md", "Start the engines")
    assert launch == f"python -m sglang.launch_server --model-path MODEL --host 0.0.0.0 {INCREMENTAL}\n"  # smol_engine

    (launch,) = live_blocks("guides/deploy.md", "Start the router")
    changes = {
        "python -m sglang_router.launch_router --host 0.0.0.0 --port 30000": "",  # `routing` runs it, on loopback
        "http://GPU_1:30000 http://GPU_2:30000": smol_engine,
    }
    flags = replaced(launch, changes).replace("\\\n", " ").split()
    database = postgres.new_database()
    with (
        routing(*flags) as router,
        host_of_the_guide(router, database) as first,
        host_of_the_guide(router, database) as second,
        nginx([first, second], tmp_path) as balancer,
        Reader(tmp_path, engine, tokens) as reader,
    ):
        reader.stand_ins["http://BALANCER:8000"] = balancer
        reader.follow("guides/deploy.md", "Check it")
        eventually(lambda: all("/v1/chat/completions status=200" in host.log() for host in (first, second)))
        assert status_of(f"{balancer}/metrics") == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_is_killed_in_mid_reply_and_the_episode_is_one_exact_sample(cluster, network, stream):
    agent = Agent(cluster, stream=stream)
    for question in QUESTIONS[:2]:
        agent.ask(question)
    doomed, survivor = agent.servers
    assert doomed is not survivor

    with ThreadPoolExecutor() as pool:
        chunks = agent.chunks
        asking = pool.submit(agent.ask, QUESTIONS[2])
        eventually(lambda: agent.chunks > chunks + 2 if stream else cluster.running())
        os.kill(doomed.process.pid, signal.SIGKILL)
        asking.result()
    agent.ask(QUESTIONS[3])

    # The balancer did not send the broken call again, so the harness saw it fail.
    tries = [(each.status_code, each.request.headers["x-stainless-retry-count"]) for each in agent.attempts[2:]]
    assert tries == ([(200, "0")] * 3 if stream else [(502, "0"), (200, "1"), (200, "0")])
    assert agent.servers[2:] == [survivor, survivor]
    agent.assert_one_exact_sample(network)


def test_a_pause_sent_to_one_server_holds_on_both(cluster, network):
    first, second = cluster.servers
    agents = [Agent(cluster, stream=True) for _ in range(4)]
    begun, late = agents[:2], agents[2:]

    def streams_open():
        return [re.search(r"streams_open (\d+)", each.http.get("/metrics").text)[1] for each in cluster.servers]

    with ThreadPoolExecutor(4) as pool:
        try:
            asking = [pool.submit(agent.ask, QUESTIONS[0]) for agent in begun]
            eventually(lambda: all(agent.chunks > 2 for agent in begun))
            first.post("/pause_generation").raise_for_status()
            eventually(lambda: not cluster.running())
            assert [each.http.get("/health").json()["paused"] for each in cluster.servers] == [True, True]
            asking += [pool.submit(agent.ask, QUESTIONS[1]) for agent in late]
            eventually(lambda: streams_open() == ["2", "2"])
            assert not cluster.running() and not any(each.done() for each in asking)
        finally:
            second.post("/continue_generation", weight_version="next").raise_for_status()
        for each in asking:
            each.result()

    for pair, versions in (begun, ["default", "next"]), (late, ["next"]):
        assert {agent.servers[0] for agent in pair} == {first, second}
        for agent in pair:
            (turn,) = agent.assert_one_exact_sample(network)["turns"]
            assert [each["version"] for each in turn["weight_versions"]] == versions

    # The same balancer takes a body beyond nginx's default limit.
    assert cluster.trainer.post("/episodes", json={"metadata": "x" * 2_000_000}).status_code == 200
