"""Which formats a model writes, from its template and vocabulary."""

from tokenkeep import Completion, Keeper, Options, Step, Vocabulary
from tokenkeep.formats import REASONING_FORMATS, TOOL_FORMATS, Format
from tokenkeep.options import MarkerMode
from tokenkeep.parsing.bodies.json import load

from ..errors import ApiError
from .encoding import Encoder
from .template import SAMPLE_ARGUMENTS, SAMPLE_NAME, SAMPLE_QUESTION, SAMPLE_TOOL, Template, sample_call


def render_sample_call(template: Template) -> str:
    """A conversation that ends in a call, or nothing if the template cannot render one."""
    message = sample_call(content="")
    # Some templates print the ID where the others print the name.
    for call_id in f"functions.{SAMPLE_NAME}:0", "sample123":
        message["tool_calls"][0]["id"] = call_id
        try:
            return template.render([SAMPLE_QUESTION, message], [SAMPLE_TOOL], add_generation_prompt=False)
        except ApiError:
            continue
    return ""


def detect_tool_calls(template: Template, encoder: Encoder, markers: MarkerMode) -> str | None:
    """The format that reads back a call as the template writes it."""
    if not (sample := render_sample_call(template)):
        return None
    ids = encoder.encode(sample)
    prompt = encoder.encode(template.render([SAMPLE_QUESTION], [SAMPLE_TOOL]))
    shared = zip(ids, prompt, strict=False)
    prompt_length = next((index for index, (one, other) in enumerate(shared) if one != other), len(prompt))

    def reads_back(name: str) -> bool:
        options = Options(tool_call_parser=name, tools=[SAMPLE_TOOL], markers=markers)
        keeper = Keeper(encoder.vocabulary, options, ids[:prompt_length])
        read = Completion.of([keeper.feed(Step(ids[prompt_length:], finish="length"))])
        calls = [(call.name, load(call.arguments)) for call in read.calls]
        return calls == [(SAMPLE_NAME, SAMPLE_ARGUMENTS)] and not read.finish.warnings

    def is_spaced_alike(name: str) -> bool:
        calls = Format.named(None, name).calls
        return calls is not None and "".join((*calls.head, SAMPLE_NAME, *calls.separator)) in sample

    return max(filter(reads_back, TOOL_FORMATS), key=is_spaced_alike, default=None)


def detect_reasoning(template: Template, vocabulary: Vocabulary, tool_call_parser: str | None) -> str | None:
    """The format whose markers the template writes or, failing that, the vocabulary has."""
    formats = {name: Format.named(name, None) for name in REASONING_FORMATS}
    # Where a family has one name for both of its formats, SGLang's detector of that name knows the family best.
    names = sorted(formats, key=lambda name: name != tool_call_parser)
    if tool_call_parser in TOOL_FORMATS:  # Harmony goes only with itself
        harmony = Format.named(None, tool_call_parser).harmony
        names = [name for name in names if formats[name].harmony == harmony]

    def signs(name: str) -> tuple[bytes, ...]:
        harmony = formats[name].harmony
        return (harmony.channel.encode(),) if harmony else formats[name].markers

    written = (name for name in names if any(sign.decode() in template.source for sign in signs(name)))
    known = (name for name in names if None not in map(vocabulary.marker_id, signs(name)))
    return next(written, None) or next(known, None)
