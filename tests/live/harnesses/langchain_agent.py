"""Usage: BASE_URL chat|streamed|responses QUESTION...  Prints each answer."""

import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

base, mode, *questions = sys.argv[1:]


def run(cmd: str) -> str:
    """Run a command."""
    return f"result of {cmd}"


options = {"streaming": mode == "streamed", "use_responses_api": mode == "responses"}
model = ChatOpenAI(base_url=f"{base}/v1", api_key="none", model="any", **options)
agent, messages = create_agent(model, [run], system_prompt="Be brief."), []
for question in questions:
    messages = agent.invoke({"messages": [*messages, {"role": "user", "content": question}]})["messages"]
    print(messages[-1].text)
