"""`duplex test`."""

import argparse
import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from duplex import DuplexError, DuplexSession, Engine
from duplex.backends.tts.local import PiperSpeaker
from duplex.frames import Pcm
from duplex.options import EngineOptions
from duplex_clients.cli.flags import add_access_arguments, add_engine_arguments, engine_settings
from duplex_clients.cli.recordings import replacing
from duplex_clients.conversations.caller import Caller, Outcome
from duplex_clients.conversations.junit import junit
from duplex_clients.conversations.phone import PhoneCall
from duplex_clients.conversations.script import TestCase, TestFile, read_script
from duplex_clients.harness.dialects import Access
from duplex_clients.harness.scenarios import spoken_part
from duplex_clients.terminal import printable

AgentFunction = Callable[[Any], Awaitable[None]]

CALLERS_VOICE = "john"  # not the agent's default, so that it is not taken for an echo
NO_TOOLS = "The agent has tools, and the chat model cannot call them. Name one that can, with --llm-model or --llm-url."


class WatchedAgent:
    """Tools that the chat model cannot call are a fault of the command line, and not of the agent or of one test."""

    def __init__(self, function: AgentFunction) -> None:
        self._function, self.lacks_tools = function, False

    async def __call__(self, call: Any) -> None:
        try:
            await self._function(call)
        except DuplexError as error:
            if error.code != "tools_unsupported":
                raise
            self.lacks_tools = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="conversations, in YAML")
    add("--url", help="call a running server, and not one in this process")
    add_access_arguments(parser)
    add("--agent", metavar="FILE:NAME", help="the agent to serve in this process, in place of the file's")
    add("--junit", type=Path, metavar="FILE", help="write the results as JUnit XML")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    scripts = {path: read_script(path) for path in arguments.files}
    if arguments.url and (arguments.model or engine_settings(arguments)):
        raise DuplexError("invalid_option", "With --url the server has the model and the agent. Leave out their flags.")
    if arguments.junit and arguments.junit.resolve() in [path.resolve() for path in scripts]:
        raise DuplexError("invalid_option", f"{arguments.junit} is an input and would be overwritten.")
    with contextlib.ExitStack() as files:  # all that can fail quickly comes before a model is loaded
        as_xml = arguments.junit and files.enter_context(replacing(arguments.junit))
        agents = {path: None if arguments.url else _agent(arguments, path, script) for path, script in scripts.items()}
        suites = asyncio.run(_run_all(arguments, scripts, agents, _speech(scripts)))
        if as_xml:
            as_xml.write(junit(suites))
    failed = [bool(outcome.differences or outcome.error) for outcomes in suites.values() for outcome in outcomes]
    print(f"{failed.count(False)} passed, {sum(failed)} failed")
    return int(any(failed))


def _agent(arguments: argparse.Namespace, path: Path, script: TestFile) -> AgentFunction | None:
    from duplex_server.agents import load_agent  # the client package has no server

    if arguments.agent or not script.agent:
        return load_agent(arguments.agent) if arguments.agent else None
    is_file = script.agent.rpartition(":")[0].endswith(".py")
    return load_agent(str(path.parent / script.agent) if is_file else script.agent)


def _speech(scripts: dict[Path, TestFile]) -> dict[Path, dict[str, Pcm]]:
    """The audio of each file's steps, by their titles."""
    steps = [(path, step) for path, script in scripts.items() for test in script.tests for step in test.steps]
    speech: dict[Path, dict[str, Pcm]] = {path: {} for path in scripts}
    for path, step in steps:
        if step.play:
            speech[path][step.title] = spoken_part(path.parent / step.play)
    if any(step.say for _, step in steps):
        with contextlib.closing(PiperSpeaker(EngineOptions())) as speaker:
            for path, step in steps:
                if step.say:
                    speech[path][step.title] = speaker.speak_plainly(step.say, CALLERS_VOICE)
    return speech


async def _run_all(
    arguments: argparse.Namespace,
    scripts: dict[Path, TestFile],
    agents: dict[Path, AgentFunction | None],
    speech: dict[Path, dict[str, Pcm]],
) -> dict[str, list[Outcome]]:
    suites: dict[str, list[Outcome]] = {str(path): [] for path in scripts}
    engine = None if arguments.url else Engine(arguments.model, **engine_settings(arguments))
    access = Access(arguments.api_key, arguments.twilio_auth_token, arguments.public_url)
    if engine:  # phone calls are signed, since only then does the agent have their `identity`
        access = Access(None, secrets.token_hex(16), "https://duplex.invalid")
    async with engine or contextlib.nullcontext():
        for path, script in scripts.items():
            agent = WatchedAgent(own) if (own := agents[path]) else None
            async with _serving(engine, agent, access) if engine else contextlib.nullcontext(arguments.url) as url:
                for test in script.tests:
                    session = _call(url, access, test)
                    suites[str(path)].append(outcome := await Caller(session, test, speech[path]).run())
                    if agent and agent.lacks_tools:
                        raise DuplexError("tools_unsupported", NO_TOOLS)
                    _show(outcome)
    return suites


def _call(url: str, access: Access, test: TestCase) -> DuplexSession | PhoneCall:
    options = msgspec.structs.asdict(test.options)
    options["transcribe"] = any(step.expect.hears for step in test.steps) or None
    if test.phone:
        return PhoneCall(url, access, test.phone, options)
    return DuplexSession.connect(url, api_key=access.api_key, **options)


@contextlib.asynccontextmanager
async def _serving(engine: Engine, agent: AgentFunction | None, access: Access) -> AsyncIterator[str]:
    """The real server on a loopback port, so that a test takes the same path here as with --url."""
    from duplex_server.serve import Server, bind
    from duplex_server.settings import Settings

    settings = Settings(public_url=access.public_url, twilio_auth_tokens=(access.twilio_auth_token or "",))
    server = Server(engine, settings, agent)
    await server.gateway.warm_up()
    with bind("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server._serve([listener]))  # `serve` would take Ctrl-C for itself
        try:
            yield f"ws://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


def _show(outcome: Outcome) -> None:
    problems = [outcome.error] if outcome.error else outcome.differences
    lines = [f"{'FAIL' if problems else 'pass'}  {outcome.name} ({outcome.seconds:.1f} s)"]
    lines += [f"      {line}" for line in (*outcome.transcript, *problems) if problems]
    print("\n".join(map(printable, lines)), flush=True)
