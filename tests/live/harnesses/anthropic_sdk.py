"""Usage: BASE_URL whole|streamed QUESTION...  Prints each answer."""

import sys

import anthropic

base, mode, *questions = sys.argv[1:]


@anthropic.beta_tool
def run(cmd: str) -> str:
    """Run a command."""
    return f"result of {cmd}"


client, messages = anthropic.Anthropic(base_url=base, api_key="none"), []
for question in questions:
    messages.append({"role": "user", "content": question})
    runner = client.beta.messages.tool_runner(
        model="any", max_tokens=1000, system="Be brief.", tools=[run], messages=messages, stream=mode == "streamed"
    )
    for reply in runner:
        message = reply.get_final_message() if mode == "streamed" else reply
        results = runner.generate_tool_call_response()
        messages = [*messages, {"role": "assistant", "content": message.content}, *([results] if results else [])]
    print(message.content[-1].text)
