"""Usage: BASE_URL responses|streamed|stateful|loose|chat QUESTION...  Prints each answer."""

import asyncio
import sys

import agents
from openai import AsyncOpenAI

base, mode, *questions = sys.argv[1:]


@agents.function_tool(strict_mode=mode != "loose")
def run(cmd: str) -> str:
    """Run a command."""
    return f"result of {cmd}"


@agents.function_tool(strict_mode=mode != "loose")
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "17 degrees and foggy"


async def main():
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(AsyncOpenAI(base_url=f"{base}/v1", api_key="none"))
    agents.set_default_openai_api("chat_completions" if mode == "chat" else "responses")
    agent, history = agents.Agent("helper", instructions="Be brief.", model="any", tools=[run, get_weather]), []
    result = None
    for question in questions:
        history.append({"role": "user", "content": question})
        if mode == "streamed":
            result = agents.Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        elif mode == "stateful":
            previous = {"previous_response_id": result and result.last_response_id, "auto_previous_response_id": True}
            result = await agents.Runner.run(agent, question, **previous)
        else:
            result = await agents.Runner.run(agent, history)
        history = result.to_input_list()
        print(result.final_output)


asyncio.run(main())
