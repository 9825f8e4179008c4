"""A tool loop in each of five libraries, at its default settings. Each returns whether it got the tool's answer."""

import os

QUESTION = "What is 2 and 3?"


def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"The sum is {a + b}"


def agents_sdk(base_url, api_key, model):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    agent = Agent(name="Adder", model=model, tools=[function_tool(add)])
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return "Five" in Runner.run_sync(agent, QUESTION, run_config=config).final_output


def pydantic_ai(base_url, api_key, model):
    from unittest import mock

    from pydantic_ai import Agent

    with mock.patch.dict(os.environ, OPENAI_BASE_URL=base_url, OPENAI_API_KEY=api_key):
        return "Five" in Agent(f"openai:{model}", tools=[add]).run_sync(QUESTION).output


def langgraph(base_url, api_key, model):
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import create_react_agent
    from langsmith import tracing_context

    agent = create_react_agent(ChatOpenAI(model=model, base_url=base_url, api_key=api_key), [add])
    with tracing_context(enabled=False):
        return "Five" in agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].text


def dspy(base_url, api_key, model):
    import dspy

    with dspy.context(lm=dspy.LM(f"openai/{model}", api_base=base_url, api_key=api_key, cache=False)):
        found = dspy.ReAct("question -> answer", tools=[add])(question=QUESTION)
    return "Five" in found.answer


def anthropic(base_url, api_key, model):
    from anthropic import Anthropic, beta_tool

    runner = Anthropic(base_url=base_url, api_key=api_key).beta.messages.tool_runner(
        model=model, max_tokens=200, tools=[beta_tool(add)], messages=[{"role": "user", "content": QUESTION}]
    )
    return "Five" in runner.until_done().content[0].text
