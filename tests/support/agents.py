"""A tool loop by each of two real agent clients, with their default settings."""

import asyncio

import agents
import anthropic
import openai

QUESTION = "What is the weather in Paris?"
REPORT = "Sunny, 21 degrees"


def run_openai_agent(base_url, streamed=False, **settings):
    """Return the cities that the tool was asked about, and the agent's answer."""
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return REPORT

    async def run():
        async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(name="Assistant", tools=[get_weather], **settings)
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    return cities, asyncio.run(run()).final_output


def run_anthropic_agent(base_url, streamed=False, **settings):
    """Return the cities that the tool was asked about, and the agent's answer."""
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return REPORT

    with anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0) as client:
        runner = client.beta.messages.tool_runner(
            model="any",
            max_tokens=256,
            max_iterations=10,
            tools=[get_weather],
            messages=[{"role": "user", "content": QUESTION}],
            stream=streamed,
            **settings,
        )
        message = runner.until_done()
    return cities, "".join(block.text for block in message.content if block.type == "text")
