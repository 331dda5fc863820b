"""Picking an adapter, through each door."""

import asyncio

import numpy as np
import pytest
import soundfile
from openai import AsyncOpenAI

from duplex import DuplexError, DuplexSession
from duplex_clients.cli.main import main
from duplex_server.protocols.chat import session_options
from duplex_server.protocols.models import lora_for
from tests.support.checkpoints import CONFORMING, DATA, PROMPT, USER, USER_FRAMES
from tests.support.conversation import audio_of, converse, free_run
from tests.support.scripted import ScriptedModel
from tests.support.server import serving

FRAMES = 6


@pytest.fixture(scope="module")
def alone(tuned):
    return {name: free_run(tuned, frames=USER_FRAMES[:FRAMES], lora=name).pcm for name in (None, "clinic", "french")}


@pytest.fixture(scope="module")
def server(tuned, alone):
    with serving(tuned) as served:
        yield served


@pytest.fixture
async def sdk(server):
    async with AsyncOpenAI(base_url=f"{server.http}/v1", api_key="unused") as client:
        yield client


async def test_calls_at_once_each_hear_their_own_adapter(server, alone):
    sessions = [DuplexSession.connect(server.url, **CONFORMING, lora=name) for name in alone]
    calls = await asyncio.gather(*(converse(session, USER[: FRAMES * 1920]) for session in sessions))
    for events, wanted in zip(calls, alone.values(), strict=True):
        np.testing.assert_allclose(audio_of(events), wanted.clip(-1, 1), atol=2e-4)
    assert np.abs(alone["clinic"] - alone[None]).max() > 0.01


async def test_a_caller_can_give_only_a_loaded_adapters_name(server, adapters):
    for name in ("clinc", str(adapters["clinic"])):
        with pytest.raises(DuplexError, match="clinic, boats, french") as caught:
            await DuplexSession.connect(server.url, lora=name).__aenter__()
        assert caught.value.code == "unknown_lora"
    with pytest.raises(DuplexError, match="lora must be the name"):
        DuplexSession.connect(server.url, lora=adapters["clinic"])
    async with DuplexSession.connect(server.url, lora="clinic", realtime=False) as session:
        with pytest.raises(DuplexError, match="cannot change during a call"):
            await session.update(lora="boats")


async def test_a_model_with_no_adapters_refuses_the_option_and_answers_to_any_model():
    with serving(model := ScriptedModel()) as server, pytest.raises(DuplexError, match="None is loaded"):
        await DuplexSession.connect(server.url, lora="clinic").__aenter__()
    assert lora_for(model.info, "clinic") is None


async def test_the_list_of_models_has_the_base_and_then_its_adapters(sdk, tuned):
    base, *others = (await sdk.models.list()).data
    assert base.id == tuned.info.name
    assert [(each.id, each.parent) for each in others] == [(name, base.id) for name in ("clinic", "boats", "french")]


@pytest.mark.parametrize(("model", "lora"), [("boats", "boats"), ("gpt-realtime", None), ("duplex", None)])
async def test_realtime_picks_an_adapter_by_model(sdk, tuned, monkeypatch, model, lora):
    opened, open_stream = [], tuned.open
    monkeypatch.setattr(tuned, "open", lambda *arguments: opened.append(open_stream(*arguments)) or opened[-1])
    async with sdk.realtime.connect(model=model) as connection:
        assert (await connection.recv()).session.model == (lora or tuned.info.name)
        assert [stream.adapter for stream in opened] == [2 if lora else 0]
        await connection.session.update(session={"type": "realtime", "model": model})
        assert (await connection.recv()).type == "session.updated"
        await connection.session.update(session={"type": "realtime", "model": "french"})
        assert "cannot change" in (await connection.recv()).error.message


async def test_realtime_refuses_a_misspelt_adapter(sdk):
    async with sdk.realtime.connect(model="clinc") as connection:
        assert (await connection.recv()).error.code == "unknown_lora"


def test_moshis_route_takes_the_name_in_its_query(tuned):
    assert session_options({"lora": "boats"}, tuned.info)["lora"] == "boats"


@pytest.mark.parametrize("how", ["url", "lora", "lora-weight"])
def test_duplex_run_answers_through_the_adapter(server, tiny_folder, adapters, alone, tmp_path, how):
    flags = {
        "url": ["--url", server.url, "--lora", "french"],
        "lora": ["--model", tiny_folder, "--device=cpu", "--lora", f"mine={adapters['french']}"],
        "lora-weight": [
            "--hf-repo",
            tiny_folder,
            "--device=cpu",
            "--lora-weight",
            adapters["french"] / "lora.safetensors",
        ],
    }[how]
    soundfile.write(tmp_path / "in.wav", USER[: FRAMES * 1920], 24_000, "FLOAT")
    line = [tmp_path / "in.wav", "-o", tmp_path / "out.wav", "--greedy", "--voice=alto", "--prompt", PROMPT, *flags]
    assert main(["run", *map(str, line)]) == 0
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0], alone["french"][:-1920].clip(-1, 1), atol=2e-4)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (["serve", "--lora", "runs/clinic"], "NAME=PATH"),
        (["serve", "--lora", "a=one", "--lora", "a=two"], "two adapters"),
        (["run", str(DATA / "user.wav"), "-o", "unwritten.wav", "--lora", "a=one", "--lora", "b=two"], "once"),
    ],
)
def test_a_mistyped_flag_is_explained(line, said, capsys, monkeypatch):
    monkeypatch.setattr("duplex_clients.cli.serve.configure_logs", lambda *arguments: None)
    assert main(line) != 0 and said in capsys.readouterr().err
