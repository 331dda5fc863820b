"""Put your own agent here: see docs/agents.md."""


async def agent(call):
    async with call.answer(prompt="You answer the phone at Elm Street Dental.", greeting="How can I help?") as session:
        async for _ in session:
            pass
