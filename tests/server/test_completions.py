import pytest

from support.engine import Script, logprob
from support.models import VOCAB_SIZE

ROUTE = "/v1/completions"


def complete(server, stream, **fields):
    """The choices, as the openai client gives them or as their chunks add up."""
    extra = {"return_token_ids": True, **fields.pop("extra", {})}
    reply = server.openai.completions.create(model="any", stream=stream, extra_body=extra, **fields)
    totals = {}
    for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
        parts, total = choice.model_dump(), totals.setdefault(choice.index, {})
        for key, value in (parts | (parts["logprobs"] or {})).items():
            if isinstance(value, str | list) and key != "logprobs":
                total[key] = total[key] + value if key in total else value
    return [totals[index] for index in sorted(totals)]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_no_parser_runs_and_offsets_are_true(server, engine, tokens, stream):
    ids = tokens("<think>", "é", "<|box|>", " one", " END", " more")
    engine.play(Script(ids, "length", pause=0.001))
    (choice,) = complete(server, stream, prompt="Hello", logprobs=1, stop="e E")
    assert (choice["text"], choice["finish_reason"]) == ("<think>é on", "stop")
    assert choice["tokens"] == ["<think>", "\\xc3", "\\xa9", "<|box|>", " one", " END"]
    assert choice["text_offset"] == [0, 7, 7, 8, 8, 11]
    assert (choice["token_ids"], choice["prompt_token_ids"]) == (ids[:-1], tokens("Hello"))
    assert engine.requests[0]["sampling_params"]["max_new_tokens"] == 16


@pytest.mark.parametrize(("output", "end", "limit"), [("<|im_end|>", "stop", 1), ("", "length", 0)])
def test_echo_has_one_entry_for_each_token_even_if_nothing_but_eos_is_generated(
    server, engine, tokens, stream, output, end, limit
):
    prompt, ids = tokens("<|im_start|> one two"), tokens(output)
    engine.play(Script(ids, end))
    (choice,) = complete(server, stream, prompt="<|im_start|> one two", echo=True, logprobs=2, max_tokens=limit)
    assert choice["text"] == "<|im_start|> one two"
    assert choice["token_logprobs"] == [
        None,
        logprob(1, prompt[1]),
        logprob(2, prompt[2]),
        *(logprob(0, t) for t in ids),
    ]
    assert [top and len(top) for top in choice["top_logprobs"]] == [None, 2, 2, *[2] * len(ids)]
    assert choice["text_offset"] == [0, 12, 16, *[20] * len(ids)]


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_gives_n_choices_for_each_prompt_in_order(server, engine, tokens, stream, as_ids):
    engine.play(lambda request: Script(request["input_ids"], "length"))
    texts = [" one", " two three"]
    choices = complete(server, stream, prompt=list(map(tokens, texts)) if as_ids else texts, n=2, echo=True)
    assert [choice["text"] for choice in choices] == [text * 2 for text in texts for _ in range(2)]
    assert server.post(ROUTE, prompt=texts, n=2).json()["usage"]["prompt_tokens"] == 3


def test_of_two_alternatives_with_one_name_the_better_stays(server, engine):
    padding = VOCAB_SIZE - 5  # it and its neighbours have no bytes
    engine.play(Script([padding], "length"))
    assert complete(server, False, prompt=[1], logprobs=3)[0]["top_logprobs"] == [{"": logprob(0, padding)}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [[1], [VOCAB_SIZE]]}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
    ],
)
def test_bad_requests(server, fields, param):
    response = server.post(ROUTE, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
