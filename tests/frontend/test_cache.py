"""The cache saves work, stays within its size, and changes no prompt."""

import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from unittest.mock import patch

import pytest

from support import frontend, models, vision
from support.frontend import CHAT, RESPONSES, ApiError
from support.growing import ROUTES, body_of, check_agents, check_same, outcome, plain_rounds, renderings_of_late_turns
from support.histories import call, calling, result, say

QUESTION = say("user", "Go.")
START, CONTENT = "{%- if tools -%}", "{{- message.content -}}"


def with_and_without_cache(folder, **flags):
    return [frontend.load(folder, max_model_len=10**6, cache_mb=size, **flags) for size in (1, 0)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return with_and_without_cache(vision.vision_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def adding(tmp_path):
    """The two models, with more code before a place in their template."""

    def load(code, place):
        assert models.TEMPLATE.count(place) == 1
        return with_and_without_cache(
            models.byte_level(tmp_path, template=models.TEMPLATE.replace(place, code + place))
        )

    return load


def check_growing(pair, rounds, **variables):
    for end in range(9, len(rounds) + 1):
        assert check_same(*pair, CHAT, body_of(sum(rounds[:end], [QUESTION]), **variables))


def rounds_for(pair, count):
    return [plain_rounds(pair[1], [number]) for number in range(count)]


@pytest.mark.parametrize("seed", range(6))
def test_agents_get_the_prompts_that_they_would_without_it(pair, seed):
    assert check_agents(*pair, seed, images=seed % 2) > 0.5


@pytest.mark.parametrize("seed", range(6))
def test_so_do_agents_whose_bodies_begin_with_known_bytes(pair, seed):
    with pair[0].scanning():
        assert check_agents(*pair, seed, images=True) > 0.5


def test_so_do_more_agents_than_it_has_room_for(pair):
    assert check_agents(*pair, "many", agents=16, turns=3) > 0.5


def test_so_do_agents_on_several_threads_with_the_same_history(pair):
    with ThreadPoolExecutor(4) as threads:
        assert min(threads.map(lambda seed: check_agents(*pair, seed, turns=6), ["one", "two"] * 2)) > 0.5


def test_so_do_agents_of_a_tokenizer_that_treats_the_start_of_a_text_apart(tmp_path):
    assert check_agents(*with_and_without_cache(models.sentencepiece(tmp_path)), "start") > 0.5


@pytest.mark.parametrize("route", ROUTES)
def test_a_late_turn_renders_few_messages(pair, route):
    cached, plain = pair
    assert max(renderings_of_late_turns(cached, route)) < 20 and min(renderings_of_late_turns(plain, route)) > 60


def test_a_late_turn_encodes_little_more_than_what_is_new(pair):
    cached, messages = pair[0], [QUESTION, *plain_rounds(pair[0], range(40))]
    cached.prompt(**body_of(messages[:-2]))
    with cached.encodings() as lengths:
        whole = cached.decode(cached.prompt(**body_of(messages)))
    assert 0 < sum(lengths) < len(whole) / 10


SPELLINGS = {
    "compact": lambda body: json.dumps(body, separators=(",", ":")),
    "indented": lambda body: json.dumps(body, indent=2),
    "with a BOM": lambda body: "\ufeff" + json.dumps(body, ensure_ascii=False),
    "history last": lambda body: json.dumps(dict(reversed(body.items()))),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_late_turn_scans_little_more_than_what_is_new(pair, route, spell):
    for last in range(60, 64):
        body = body_of([QUESTION, *plain_rounds(pair[1], range(last), "Seen, {é}.")], route)
        with pair[0].scanning() as lengths:
            ids = pair[0].prompt_of_bytes(route, spell(body).encode())
        assert ids == pair[1].prompt(route, **body)
    assert sum(lengths) < len(spell(body)) / 4


@pytest.mark.parametrize(
    "ending",
    [
        '], "messages": [{"role": "user", "content": "Other."}]}',
        '], "messages": 5}',
        ', {"role": "nobody"}]}',
        ', {"role": "user", "content": "\\ud83d."}]}',
        ", 7]}",
        ', {"role": "user" "content": ""}]}',
        "]",
    ],
)
def test_whatever_follows_known_bytes_is_read_as_without_them(pair, ending):
    def read(model, text):
        try:
            return model.prompt_of_bytes(CHAT, text.encode())
        except ApiError as error:
            return error.message

    start = json.dumps({"messages": [QUESTION, *plain_rounds(pair[1], range(20))]}).removesuffix("]}")
    with pair[0].scanning() as lengths:
        assert read(pair[0], start + "]}") == read(pair[1], start + "]}")
        assert read(pair[0], start + ending) == read(pair[1], start + ending)
    assert min(lengths) < len(start) / 2


def test_known_bytes_count_towards_the_limit_on_arrays_and_objects(pair):
    message = say("user", [{"type": "text", "text": "Go.", "ignored": [[]] * 100}])
    with pair[0].scanning(), patch("tokenkeep_frontend.core.limits.JSON_CONTAINERS", 3000):
        accepted = [check_same(*pair, CHAT, {"messages": [message] * count}) for count in range(5, 35)]
    assert accepted[0] and not accepted[-1]


def test_another_field_with_the_same_bytes_is_not_taken_for_the_history(pair):
    messages = [QUESTION, *plain_rounds(pair[1], range(20))]
    with pair[0].scanning() as lengths:
        for history in messages, [say("user", "Other.")]:
            assert check_same(*pair, CHAT, {"metadata": messages, "messages": history})
    assert min(lengths) > len(json.dumps(messages, separators=(",", ":")))


def test_a_full_cache_forgets_the_conversation_that_has_waited_longest(pair):
    def largest_rendering(name, rounds):
        with pair[0].renderings() as counts:
            pair[0].prompt(**body_of([QUESTION, *plain_rounds(pair[0], range(rounds), name)]))
        return max(counts)

    largest_rendering("Idle", 20)
    for number in range(20):
        largest_rendering(f"Other {number}", 20)
        busy = largest_rendering("Busy", 20 + number)
    assert busy < 20 and largest_rendering("Idle", 21) == 43


@pytest.mark.parametrize("when", ["true", "asked"], ids=["always", "if asked"])
@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("{{ loop.index }}", CONTENT),
        ("{{ loop.revindex }}", CONTENT),
        ("{{ messages | length }}", START),
        ("{{ messages | length }}", "{%- if add_generation_prompt -%}"),
        ("{{ 'old' if loop.revindex > 4 }}", CONTENT),
    ],
    ids=["numbers", "numbers from the end", "count first", "count last", "marks the old"],
)
def test_a_template_that_counts_stays_right(adding, code, place, when):
    """No sample at load can show what a template does only if a request asks."""
    pair = adding(f"{{% if {when} %}}{code}{{% endif %}}", place)
    check_growing(pair, rounds_for(pair, 18), asked=True)


def test_a_template_that_changes_within_the_samples_at_load_stays_right(adding):
    pair = adding("{{ 'It is long.' if messages | length > 24 }}", START)
    check_growing(pair, rounds_for(pair, 15))


@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("{{ 'old' if loop.revindex > 40 }}", CONTENT),
        ("{{ 'long' if messages | length > 40 }}", START),
        ("{{ 'latest' if message.reasoning_content and not messages[loop.index:] | selectattr('reasoning_content') | list }}", CONTENT),
    ],
)  # fmt: skip
def test_a_template_that_looks_further_back_than_a_window_stays_right(adding, code, place):
    pair = adding(code, place)
    rounds = rounds_for(pair, 24)
    rounds[0][0]["reasoning_content"] = rounds[15][0]["reasoning_content"] = "Hm."
    check_growing(pair, rounds)


def test_a_tokenizer_that_cuts_long_text_at_fixed_places_keeps_its_ids(tmp_path):
    code = models.tiktoken_class(tmp_path) / "tokenization_tiktoken.py"
    whole = 'self.model.encode(text, allowed_special="all")'
    cut = f"[id for at in range(0, len(text), 25_000) for id in {whole.replace('text', 'text[at : at + 25_000]')}]"
    code.write_text(code.read_text().replace(whole, cut))
    pair = with_and_without_cache(tmp_path, trust_remote_code=True)
    for spaces in range(3):  # so that some cut falls within a token
        question = say("user", "Go" + " " * spaces)
        for count in range(5, 9):
            assert check_same(*pair, CHAT, body_of([question, *plain_rounds(pair[1], range(count), "tea " * 900)]))


def test_the_date_is_todays(adding):
    pair = adding("{{ strftime_now('%d %B') }}", START)
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        for count in range(9, 30):
            clock.now.return_value = datetime(2030, 5, count // 3)
            body = body_of([QUESTION, *plain_rounds(pair[1], range(count))])
            assert check_same(*pair, CHAT, body)
        assert pair[0].decode(pair[0].prompt(**body)).startswith("09 May")


def test_a_question_drops_reasoning_from_long_before(pair):
    rounds = rounds_for(pair, 20)
    rounds[0][0]["reasoning_content"] = "Hm."
    rounds[15] = [say("assistant", "Done."), say("user", "Go on.")]
    check_growing(pair, rounds)


def test_an_id_from_long_before_is_seen_to_be_used_again(adding):
    calls = "messages[:loop.index0] | map(attribute='tool_calls') | select | map('first') | map(attribute='id') | list"
    code = "{{ message.tool_call_id }}{% for call in message.tool_calls or [] %}{{ call.id }}{% endfor %}"
    pair = adding(code + f"{{{{ 'again' if message.tool_calls and message.tool_calls[0].id in {calls} }}}}", CONTENT)
    rounds = rounds_for(pair, 18)
    check_growing(pair, [*rounds, rounds[0]])


def test_a_call_without_an_id_is_given_the_same_one(adding):
    pair = adding(
        "{{ message.tool_call_id }}{% for call in message.tool_calls or [] %}{{ call.id }}{% endfor %}", CONTENT
    )
    check_growing(pair, [*rounds_for(pair, 18), [calling(call("a", "{}"), call("", "{}")), result("a", "A")]])


@pytest.mark.parametrize("route", ROUTES)
def test_a_refusal_names_the_same_message_and_spoils_no_later_turn(pair, route):
    messages = [QUESTION, *plain_rounds(pair[1], range(20))]
    assert check_same(*pair, route, body_of(messages[:-2], route))
    assert not check_same(*pair, route, body_of([*messages[:-1], messages[-1] | {"content": "raise"}], route))
    assert check_same(*pair, route, body_of(messages, route))


def test_variables_that_python_takes_for_equal_are_told_apart(adding):
    pair = adding("{{ level }}", START)
    for count, level in enumerate([1, 1.0, True], 20):
        assert check_same(*pair, CHAT, body_of([QUESTION, *plain_rounds(pair[1], range(count))], level=level))


def test_a_variable_that_shows_only_in_an_old_round_is_seen(adding):
    pair = adding("{{ '!' if message.content == 'Old.' and loud }}", CONTENT)
    rounds = rounds_for(pair, 21)
    rounds[0][0]["content"] = "Old."
    check_growing(pair, rounds[:-1])
    assert check_same(*pair, CHAT, body_of(sum(rounds, [QUESTION]), loud=True))


def test_a_marker_within_a_longer_token_is_no_place_to_start_from(tmp_path):
    pair = with_and_without_cache(models.byte_level(tmp_path, special=[*models.SPECIAL, "\n<|im_start|>"]))
    check_growing(pair, rounds_for(pair, 14))


def with_rounds(model, number):
    return body_of([QUESTION, *plain_rounds(model, range(12), f"🍵 {number} " + "word " * 200)])


def with_short_messages(model, number):
    return body_of([say(role, f"{number}") for role in ["user", "assistant"] * 100])


def with_own_tools(model, number):
    properties = {f"p{n}": {"type": "string", "description": f"About {number}."} for n in range(160)}
    function = {"name": "run", "parameters": {"type": "object", "properties": properties}}
    return body_of([QUESTION], tools=[{"type": "function", "function": function}])


@pytest.mark.parametrize("make_body", [with_rounds, with_short_messages, with_own_tools])
def test_its_true_memory_stays_within_its_size(folder, make_body):
    model = frontend.load(folder, max_model_len=10**6, cache_mb=1)
    outcome(model, CHAT, make_body(model, "first"))
    tracemalloc.start()
    try:
        for number in range(30):
            assert model.prompt(**make_body(model, number))
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 2**16 < held < 1.25 * 2**20


def test_known_items_without_a_message_count_towards_its_size(folder):
    model = frontend.load(folder, max_model_len=10**6, cache_mb=1)
    model.prompt(RESPONSES, input=[QUESTION])
    tracemalloc.start()
    try:
        for count in range(1000, 12_001, 1000):
            assert model.prompt(RESPONSES, input=[QUESTION, *[{"type": "additional_tools"}] * count])
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1.25 * 2**20
