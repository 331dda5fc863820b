"""`mcp` and `mcp_config`, against servers made with MCP's own SDK."""

import asyncio
import contextlib
import json
import sys

import psutil
import pytest

from duplex import DuplexError
from duplex.agent.mcp import connect_all
from duplex.agent.mcp_config import ServerConfig, read_config
from duplex.options import engine_options
from tests.agent.test_tools import with_chat
from tests.support import mcp_server
from tests.support.chat_server import call
from tests.support.mcp_server import over_http
from tests.support.server import eventually


@pytest.fixture
def config(tmp_path):
    def write(**servers):
        (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}, indent=2))
        return path

    return write


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not look like a busy server."""
    monkeypatch.setattr("duplex.agent.mcp.PING_S", 60)
    monkeypatch.setattr("duplex.agent.mcp.WAIT_S", 60)


@contextlib.asynccontextmanager
async def connected(**options):
    async with contextlib.AsyncExitStack() as stack:
        yield {tool.name: tool for tool in await connect_all(engine_options(options), stack)}


def url(port):
    return f"http://127.0.0.1:{port}/mcp"


@pytest.mark.parametrize("kind", ["sessionless", "sessions", "400", "sse"])
async def test_the_first_call_after_a_restart_runs_exactly_once(kind, config, caplog):
    booked = []
    with contextlib.ExitStack() as running:
        port = running.enter_context(over_http(booked, token="t", kind=kind))
        address = url(port).replace("mcp", "sse") if kind == "sse" else url(port)
        async with connected(
            mcp_config=config(diary={"url": address, "headers": {"Authorization": "Bearer t"}})
        ) as tools:
            assert await tools["book"].run({"day": "Monday"}) == ("Booked Monday.", None)
            assert "was lost" not in caplog.text
            await asyncio.to_thread(running.close)
            running.enter_context(over_http(booked, port, "t", kind))
            outcomes = await asyncio.gather(*(tools["book"].run({"day": day}) for day in ("Friday", "Sunday")))
    assert outcomes == [("Booked Friday.", None), ("Booked Sunday.", None)]
    assert sorted(booked) == ["Friday", "Monday", "Sunday"]
    assert kind == "sessionless" or ("diary was lost" in caplog.text and "diary is back" in caplog.text)


async def test_while_a_server_is_down_or_refuses_its_token_tools_are_not_run_and_the_log_says_why(caplog, monkeypatch):
    with contextlib.ExitStack() as running:
        port = running.enter_context(over_http(booked := []))
        async with connected(mcp=url(port)) as tools:
            await asyncio.to_thread(running.close)
            for server, why in [(contextlib.nullcontext(), "ConnectError"), (over_http([], port, "new"), "status 401")]:
                with server, monkeypatch.context() as impatient:
                    impatient.setattr("duplex.agent.mcp.WAIT_S", 0.01)
                    assert "was not run" in (await tools["book"].run({"day": "Monday"}))[1]
                    await eventually(lambda why=why: why in caplog.text)
            running.enter_context(over_http(booked, port))
            assert await tools["book"].run({"day": "Friday"}) == ("Booked Friday.", None)
    assert booked == ["Friday"]


async def test_a_command_gets_its_own_environment_and_is_started_again_if_it_died_while_idle(
    config, tmp_path, monkeypatch
):
    monkeypatch.setenv("DIARY_KEY", "s3cret")
    env = {"KEY": "${DIARY_KEY}", "PORT": 9000, "DEBUG": True}
    path = config(
        diary={"command": sys.executable, "args": ["-P", mcp_server.__file__], "env": env, "cwd": str(tmp_path)}
    )
    async with connected(mcp_config=path) as tools:

        async def setting(name):
            return (await tools["setting"].run({"name": name}))[0]

        found = [await setting(name) for name in ("KEY", "PORT", "DEBUG", "DIARY_KEY", "cwd")]
        assert found == ["s3cret", "9000", "true", "unset", str(tmp_path)]
        (child := psutil.Process(int(await setting("pid")))).kill()
        await eventually(lambda: not child.is_running())
        assert await setting("KEY") == "s3cret"


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
async def test_a_wrong_token_is_named_and_not_quoted(config, path, caplog):
    with over_http([], token="right") as port, pytest.raises(DuplexError, match=r"diary.*401.*headers") as raised:
        entry = {"url": f"http://127.0.0.1:{port}{path}?key=s3cret", "headers": {"Authorization": "Bearer s3cret"}}
        await connected(mcp_config=config(diary=entry)).__aenter__()
    assert raised.value.code == "mcp_failed" and "s3cret" not in raised.value.message + caplog.text


async def test_each_form_of_result_reaches_the_model_once():
    expected = {
        "structured": '{"free": ["9:00"]}',
        "summary": 'Found one.\n{"free": ["9:00"]}',
        "twice": '{"free":["9:00"]}',
        "resource": "Closed on Monday.",
        "link": "[hours: note://2]",
    }
    with over_http([]) as port:
        async with connected(mcp=url(port)) as tools:
            assert {form: (await tools["notes.read"].run({"form": form}))[0] for form in expected} == expected
            assert await tools["days"].run({}) == ("Monday\nFriday", None)


async def test_tools_with_one_name_take_their_servers_names(config):
    with over_http(north := []) as first, over_http(south := []) as second:
        with pytest.raises(DuplexError, match=rf"{first} \(number 1.*{second} \(number 2.*a tool named book"):
            await connected(mcp=[url(first), url(second)]).__aenter__()
        servers = {
            "north": {"url": url(first), "includeTools": ["book", "days"]},
            "south side": {"url": url(second), "disabledTools": ["days", "setting", "notes.read"]},
            "off": {"command": "no-such-program", "env": {"KEY": "${UNSET}"}, "disabled": True},
        }
        engine = with_chat({"book": [call("south_side_book", day="Friday")]}, mcp_config=config(**servers))
        async with engine, engine.session(realtime=False) as session:
            await session.send_text("Book it.")
            assert (await session.reply()).text == "Result Booked Friday."
    assert [tool["name"] for tool in engine.chat.requests[0].tools] == ["north_book", "days", "south_side_book"]
    assert (north, south) == ([], ["Friday"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("top", "address"), [("mcpServers", "url"), ("mcpServers", "serverUrl"), ("servers", "url")])
def test_the_file_is_read_as_other_programs_write_it(tmp_path, encoding, top, address, monkeypatch, caplog):
    monkeypatch.setenv("TOKEN", "abc\n")
    headers = {"Authorization": "Bearer ${env:TOKEN}", "Region": "${NO_SUCH_REGION:-eu}"}
    entry = {"type": "http", address: "https://diary.test/mcp", "headers": headers, "autoApprove": [], "timeout": 9}
    text = json.dumps({"theme": "dark", top: {"café": entry}}, indent=2, ensure_ascii=False)
    (path := tmp_path / "mcp.json").write_text(text, encoding, newline="\r\n")
    headers = {"Authorization": "Bearer abc", "Region": "eu"}
    assert read_config(path) == {"café": ServerConfig(url="https://diary.test/mcp", headers=headers, type="http")}
    assert caplog.messages == ["These fields of the MCP server café have no effect: timeout."]


@pytest.mark.parametrize(
    ("servers", "said"),
    [
        ("{}", "names no server"),
        ('{"a": {"command": "s3cret"},\n}', "is not JSON at line"),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "'a' twice"),
        ('{"a": "s3cret"}', "server 'a'.*Expected `object`"),
        ('{"a": {"comand": "x"}}', 'either "command" or "url"'),
        ('{"a": {"command": "x", "args": "--key s3cret"}}', r"Expected `array`.*args"),
        ('{"a": {"command": "x", "disabled": "yes"}}', "Expected `bool`.*disabled"),
        ('{"a": {"command": "x", "type": "http"}}', "does not go with"),
        ('{"a": {"command": "x", "allowedTools": ["read"]}}', '"allowedTools" is not known'),
        ('{"a": {"command": "x", "env": {"KEY": "${NO_SUCH_KEY}"}}}', "variable NO_SUCH_KEY, which is not set"),
        ('{"a": {"url": "ws://s3cret"}}', "must begin with http"),
        ('{"a": {"url": "http://a.test", "headers": {"Key": "s3cret\\nHost: b"}}}', "the header 'Key'"),
    ],
)
def test_a_file_that_cannot_work_is_explained_without_its_secrets(tmp_path, servers, said):
    (path := tmp_path / "mcp.json").write_text(f'{{"mcpServers": {servers}}}')
    with pytest.raises(DuplexError, match=said) as raised:
        read_config(path)
    assert "mcp.json" in raised.value.message and "s3cret" not in raised.value.message
