"""Whatever a harness, an engine and a server do in an episode, the sixth law holds."""

from collections import Counter
from contextlib import ExitStack, closing

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tokenizers import Tokenizer

from support.engine import Engine, Script, breaking
from support.episodes import HELLO, ROUTES, Rollout, kept_of, rewritten
from support.frontend import in_this_process
from support.histories import say
from support.processes import eventually
from support.writers import turn_of, write_turn

# Few texts, so that there are twins.
outputs = st.tuples(st.sampled_from(["", "hm", "I  see"]), st.sampled_from(["Yes.", "tea 🍵"]), st.integers(0, 2))
manners = st.fixed_dictionaries({"dialect": st.sampled_from(list(ROUTES)), "stream": st.booleans()})
changes = st.sampled_from([{"arguments": '{"cmd": "tidied"}'}, {"name": "wait", "arguments": '{"why": "tidied"}'}])
any_index = st.integers(0, 1000)


class Host:
    def __init__(self, engine, store):
        self._stack, self._arguments = ExitStack(), (engine, store)
        self._start()

    def restart(self):
        self.close()
        self._start(fast_encoder=False)  # which halves the time to start, and must change no ID

    def _start(self, **flags):
        self.http, self.model = self._stack.enter_context(in_this_process(*self._arguments, **flags))

    def close(self):
        self._stack.close()


class EpisodeMachine(RuleBasedStateMachine):
    def __init__(self, host, engine, tokens, end_of_turn):
        super().__init__()
        self.host, self.engine, self.end_of_turn = host, engine, end_of_turn
        self.rollout = Rollout(host.http, engine, tokens)
        self.histories = [(HELLO, 0)]
        """Each with the count of sampled turns that its next prompt must hold exactly."""
        self.last = None
        self.attempts = Counter()
        self.turns = 0
        """For texts that no other turn has."""
        self.reasons = "hm" in host.model.decode(self._ids(("hm", "Yes.", 0)))

    @initialize(keep_reasoning=st.sampled_from([True, True, False]))
    def open(self, keep_reasoning):
        self.keeps_reasoning = keep_reasoning
        self.rollout.put(keep_reasoning=keep_reasoning).raise_for_status()

    @rule(output=outputs, manner=manners)
    def take_a_turn(self, output, manner):
        self._generate(self.histories[-1], output, manner)

    @rule(index=any_index, output=outputs, manner=manners)
    def fork(self, index, output, manner):
        self._generate(self.histories[index % len(self.histories)], output, manner)

    @rule(output=outputs, manner=manners, at=any_index, how=st.sampled_from(["abort", "cut"]))
    def take_a_turn_that_breaks(self, output, manner, at, how):
        self._generate(self.histories[-1], output, manner, breaks={at % len(self._ids(output)): how})

    @rule(output=outputs, at=any_index)
    def take_a_turn_that_the_limit_cuts(self, output, at):
        ids, (messages, depth) = self._ids(output), self.histories[-1]
        response = self.rollout.sample(messages, ids[: 1 + at % (len(ids) - 1)], end="length")
        self.attempts[_request_of(response)] += 1
        reply = response.json()["choices"][0]["message"]
        results = [say("tool", "Cut.", tool_call_id=each["id"]) for each in reply.get("tool_calls", [])]
        # Only chat can take back arguments that were cut, so the history goes on from the turn after.
        self._generate(
            ([*messages, reply, *(results or [say("user", "Go on")])], depth + 1), output, {}, keeps=not results
        )

    @rule(output=outputs, manner=manners, change=changes, later=st.booleans())
    def rewrite_a_call(self, output, manner, change, later):
        """It continues the first time. To rewrite it again is an edit, which the model must see."""
        self.turns += 1
        calling = output[0], f"Step {self.turns}.", max(1, output[2])  # no twin, which numbered IDs would fit too
        index, depth = len(self.histories[-1][0]), self.histories[-1][1]
        self._generate(self.histories[-1], calling, manner, with_our_ids=True)
        history = rewritten(self.histories.pop()[0], index, **change)
        shown = self._generate((history, depth + 1), output, manner)
        assert ("tidied" not in shown) == self.keeps_reasoning or "tidied" in str(history[:index])
        if later:
            edited = rewritten(history, index, arguments=f'{{"cmd": "cleared{self.turns}"}}')
            assert f"cleared{self.turns}" in self._generate((edited, depth), output, manner)

    @rule(output=outputs, manner=manners, appended=st.sampled_from(["", "\nNOTE: ran"]))
    def put_a_stop_string_back(self, output, manner, appended):
        self.turns += 1
        (messages, depth), text = self.histories[-1], f"Code {self.turns} END"
        ids = self._ids_through((output[0], text, 0), text)
        stops = {"stop_sequences" if manner["dialect"] == "messages" else "stop": ["END", "NOTE:"]}
        self.attempts[_request_of(self.rollout.sample(messages, ids, end="hang", **manner, **stops))] += 1
        history = [*messages, say("assistant", text + appended), say("user", "Output")]
        assert text + appended in self._generate((history, depth + 1), output, manner | stops)

    @precondition(lambda self: self.reasons)
    @rule(output=outputs, manner=manners)
    def cut_the_reasoning(self, output, manner):
        self.turns += 1
        (messages, depth), thought = self.histories[-1], f"Try {self.turns} then"
        ids = self._ids_through((thought, "Yes.", 0), thought)
        self.attempts[_request_of(self.rollout.sample(messages, ids, end="length", **manner))] += 1
        history = [*messages, say("assistant", ""), say("user", "Be brief")]
        shown = self._generate((history, depth + 1), output, manner)
        closer = turn_of(self.host.model.options.tool_call_parser)[0].partition("{}")[2].strip()
        assert not self.keeps_reasoning or shown.rpartition(thought)[2].lstrip().startswith(closer)

    @rule(index=any_index, edit=st.sampled_from(["change", "drop", "insert"]))
    def edit(self, index, edit):
        messages = list(self.histories[-1][0])
        index %= len(messages)
        if edit == "change":
            messages[index] = messages[index] | {"content": f"edited{len(self.histories)}"}
        elif edit == "drop":
            messages = [say("user", "A summary"), *messages[index:]]
        else:
            messages += [say("assistant", "Made up"), say("user", "Go on")]
        self.histories.append((messages, 0))

    @precondition(lambda self: self.last)
    @rule()
    def retry(self):
        messages, manner, kept = self.last
        self.engine.play(Script([1], "length"))
        again = self.rollout.send(messages, headers={"x-stainless-retry-count": "1"}, **manner).raise_for_status()
        if self.attempts[_request_of(again)] == 1:
            assert self.engine.requests == [] and _words(kept_of(again, manner.get("dialect", "chat"))) == _words(kept)
        else:
            self.rollout.generations.append((self.engine.requests[0]["input_ids"], [1]))
        self.attempts[_request_of(again)] += 1

    @rule(output=outputs, dialect=st.sampled_from(list(ROUTES)))
    def hang_up(self, output, dialect):
        self.engine.play(Script(self._ids(output)[:-1], "hang"))
        with self.rollout.stream(self.histories[-1][0], dialect) as response:
            assert response.status_code == 200
        self.attempts[_request_of(response)] += 1
        eventually(lambda: self.engine.running == 0)

    @rule()
    def restart(self):
        self.host.restart()
        self.rollout.http = self.host.http

    @invariant()
    def the_sixth_law_holds(self):
        samples = self.rollout.samples()
        assert [sample["branch"] is None for sample in samples] == [number == 0 for number in range(len(samples))]
        kept = [sample for sample in samples if sample["role"] in ("main", "subagent")]
        trained = {_through(sample, turn) for sample in kept for turn in sample["turns"] if _has_loss(sample, turn)}
        assert trained == {_through(sample, turn) for sample in kept for turn in sample["turns"]}

    def _ids(self, output):
        reasoning, text, count = output
        options = self.host.model.options
        calls = [("run", {"cmd": f"echo {number}"}) for number in range(count)]
        written = write_turn(options.tool_call_parser, reasoning if options.reasoning_parser else "", text, calls)
        return self.rollout.tokens(self.end_of_turn(written))

    def _ids_through(self, output, words):
        return self.rollout.tokens(self.host.model.decode(self._ids(output)).partition(words)[0] + words)

    def _generate(self, history, output, manner, breaks=None, keeps=True, with_our_ids=False):
        """Returns the prompt's text."""
        (messages, depth), ids = history, self._ids(output)
        self.engine.play(breaking(Script(ids, step=5), breaks or {}))
        response = self.rollout.send(messages, **manner).raise_for_status()
        prompt = self.engine.requests[0]["input_ids"]
        earlier = {tuple(before + sampled) for before, sampled in self.rollout.generations}
        assert not self.keeps_reasoning or sum(tuple(prompt[: len(each)]) == each for each in earlier) >= depth
        shown = self.host.model.decode(prompt)
        assert all(each["content"] in shown for each in messages if each["role"] != "assistant")
        self.rollout.generations.append((prompt, ids))
        kept = kept_of(response, manner.get("dialect", "chat"), with_our_ids)
        assert (kept[0]["content"], len(kept) - 1) == output[1:]
        self.last = messages, manner, kept
        self.attempts[_request_of(response)] += 1
        if keeps:
            following = [] if kept[1:] else [say("user", "More")]
            self.histories.append(([*messages, *kept, *following], depth + 1))
        return shown


def _through(sample, turn):
    return tuple(sample["input_ids"][: turn["tokens"][1]])


def _has_loss(sample, turn):
    return sample["loss_mask"][turn["tokens"][0]]


def _request_of(response):
    return response.request.url.path, response.request.content


def _words(messages):
    return [(each["content"], [call["function"] for call in each.get("tool_calls", [])]) for each in messages]


def check_episodes(folder, store, end_of_turn, examples):
    """`end_of_turn` completes a turn's text as the model would."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def tokens(text):
        return tokenizer.encode(text).ids if isinstance(text, str) else text

    with Engine(folder) as engine:
        engine.context = 10**5
        with closing(Host(engine, store)) as host:
            run_state_machine_as_test(
                lambda: EpisodeMachine(host, engine, tokens, end_of_turn),
                settings=settings(max_examples=examples, stateful_step_count=14),
            )
