import json
from html.parser import HTMLParser

import pytest

from support.engine import Script
from support.processes import KEEP_ALL, run, serving
from support.replies import entry


def chunk(text=None, entries=None, top=None, **choice):
    logprobs = entries and {"content": entries}
    return {"choices": [{"index": 0, "delta": {"content": text}, "logprobs": logprobs, **choice}], **(top or {})}


def usage(count):
    return {"choices": [], "usage": {"completion_tokens": count}}


def save(path, chunks):
    path.write_text("".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + "data: [DONE]\n\n")
    return path


HI, EOS, STOP = (
    chunk("Hi", [entry("Hi", 1)]),
    chunk(None, [entry("</s>", 2)]),
    chunk(finish_reason="stop", matched_stop=2),
)
PROMPT = chunk(top={"prompt_token_ids": [9]})


@pytest.mark.parametrize(
    ("chunks", "codes"),
    [
        ([PROMPT, HI, EOS, STOP, usage(2)], []),
        ([HI, STOP, EOS, usage(2)], []),
        ([chunk("Hi"), STOP, usage(2)], []),
        ([HI, STOP, usage(2)], ["missing_logprobs"]),
        ([HI, STOP], ["missing_logprobs"]),
        ([HI, EOS, EOS, STOP, usage(2)], ["extra_logprobs"]),
        ([chunk("Hi", [entry("Hi", 1)], token_ids=[1]), EOS, STOP], ["missing_ids"]),
        ([HI, EOS, chunk(token_ids=[2, 1]), STOP], ["ids_disagree"]),
        ([HI, chunk("!"), EOS, STOP], ["bytes_miss_text"]),
        ([PROMPT, PROMPT, HI, EOS, STOP], ["prompt_ids_repeated"]),
        ([HI], ["no_finish"]),
        ([HI, {"error": {"message": "gone"}}], ["error", "no_finish"]),
        ([STOP, chunk("late")], ["text_after_finish"]),
        ([chunk("hm</think>Hi"), STOP], ["reasoning_in_content"]),
        ([chunk("<|tool_calls_section_begin|>"), STOP], ["call_in_content"]),
    ],
)
def test_findings(tmp_path, chunks, codes):
    result = run("inspect", save(tmp_path / "reply.sse", chunks), "--json")
    assert ([finding["code"] for finding in json.loads(result.stdout)["findings"]], result.returncode) == (
        codes,
        int(bool(codes)),
    )


def test_a_capture_reads_the_same_however_it_was_saved(tmp_path):
    path = save(tmp_path / "reply.sse", [HI, EOS, STOP, usage(2)])
    clean = run("inspect", path).stdout
    messy = (
        path.read_text()
        .replace("data: [DONE]\n\n", "")
        .replace("null", "NaN")
        .replace("\n\n", "\n\n: ping\n\n")
        .replace("\n", "\r\n")
    )
    path.write_bytes(b"\xef\xbb\xbf" + messy.encode())
    assert run("inspect", path).stdout == clean and '"</s>"  <- EOS' in clean


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "neither"),
        (b'data: {"choices": []}\n\ndata: {"cho', "line 3"),
        (b'{"object": "list"}', "not a chat reply"),
        (b'{"choices": 5}', "not a chat or Messages reply"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, data, words):
    (path := tmp_path / "reply").write_bytes(data)
    result = run("inspect", path)
    assert result.returncode == 2 and words in result.stderr


def test_a_models_text_stays_text(tmp_path):
    hostile = '<script>alert(1)</script>"><img src=x>\x1b[2J\x9b[bold]:smile:\u202e'
    scored = entry(hostile) | {"top_logprobs": [entry(hostile)]}
    reply = [chunk(hostile, [scored], **{hostile: 1}), chunk(finish_reason=hostile), {"error": hostile}]
    path, page = save(tmp_path / "reply.sse", reply), tmp_path / "page.html"
    shown = run("inspect", path, "--html", page).stdout + run("inspect", path, "--json").stdout
    assert not set(shown) & set("\x1b\x9b\u202e") and "\\x1b[2J\\x9b[bold]:smile:" in shown

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page.read_text())
    assert not tags & {"script", "img", "link"} and any("<script>alert(1)</script>" in text for text in texts)


@pytest.mark.parametrize("flags", [[], ["--no-stream"]])
def test_asking_a_server_shows_parts_and_the_cut(server, engine, tokens, flags):
    engine.play(Script(tokens("<think>", "hm", "</think>", " one", " END", " more"), "length"))
    result = run("inspect", "--url", server.url, "--prompt", "Hi", "--fields", '{"stop": "ND"}', "--json", *flags)
    report = json.loads(result.stdout)
    assert (result.returncode, report["streamed"], report["fields"]["prompt_token_ids"]) == (0, not flags, 1)
    shown = [(token["text"], token["part"], token["cut"]) for token in report["choices"][0]["tokens"]]
    assert shown[-4:] == [
        ("m", "reasoning", None),
        ("</think>", "markup", None),
        (" one", "content", None),
        (" END", "content", 2),
    ]


def test_parts_are_inferred_where_a_server_sends_no_spans(server, engine, tokens, tmp_path):
    engine.play(Script(tokens("<think>", " one", "</think>", " two", "<|im_end|>")))
    reply = server.chat(**KEEP_ALL).json()
    del reply["choices"][0]["tokenkeep"]
    (path := tmp_path / "reply.json").write_text(json.dumps(reply, indent=2))
    shown = json.loads(run("inspect", path, "--json").stdout)["choices"][0]["tokens"]
    assert [token["part"] for token in shown] == ["markup", "reasoning", "markup", "content", "stop"] and shown[-1][
        "eos"
    ]


@pytest.mark.parametrize("route", ["", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_saved_reply_shows_what_the_server_did(server, engine, tokens, tmp_path, route):
    engine.play(Script(ids := tokens(" one<|im_end|>")))
    asked = json.loads(run("inspect", "--url", server.url + route, "--save", tmp_path / "reply", "--json").stdout)
    saved = json.loads(run("inspect", tmp_path / "reply", "--json").stdout)
    assert saved["choices"] == asked["choices"] and asked["findings"] == []
    assert [(token["id"], token["logprob"] < 0) for token in saved["choices"][0]["tokens"]] == [
        (id, True) for id in ids
    ]


def test_a_refusal_is_saved_too(server, tmp_path):
    result = run("inspect", "--url", server.url, "--fields", '{"n": -1}', "--save", tmp_path / "reply")
    assert result.returncode == 2 and "error" in json.loads((tmp_path / "reply").read_text())


def test_the_page_does_not_replace_the_reply(tmp_path):
    before = (path := save(tmp_path / "reply.sse", [HI, EOS, STOP])).read_text()
    assert run("inspect", path, "--html", path).returncode == 2 and path.read_text() == before


def test_the_prompt_is_shown_as_the_model_had_it(server, engine, tokens, tmp_path):
    engine.play(Script(tokens(" one<|im_end|>")))
    shown = run("inspect", "--url", server.url, "--prompt", "<b>tea\x1b", "--html", tmp_path / "page.html").stdout
    assert "  <|im_start|>user\n  <b>tea\\x1b<|im_end|>" in shown
    assert "&lt;b&gt;tea\\x1b&lt;|im_end|&gt;" in (tmp_path / "page.html").read_text()


def test_alternatives_are_shown(tmp_path):
    scored = entry("Hi") | {"top_logprobs": [entry("Hi"), entry("Yo") | {"logprob": -2}]}
    path = save(tmp_path / "reply.sse", [chunk("Hi", [scored]), EOS, STOP])
    assert '"Hi" -0.5000  "Yo" -2.0000' in run("inspect", path, "--html", tmp_path / "page.html").stdout
    assert "Yo&#34; -2.0000" in (tmp_path / "page.html").read_text()


def test_markers_are_no_finding_in_a_recording_where_no_parser_ran(engine, tokens, tmp_path):
    engine.play(Script(tokens("<think>hm</think><tool_call><|im_end|>")))
    with serving("--backend", engine.url, "--record", tmp_path) as server:
        server.post("/v1/completions", prompt="tea").raise_for_status()
        server.chat(separate_reasoning=False).raise_for_status()
    assert [run("inspect", path).returncode for path in tmp_path.iterdir()] == [0, 0]
