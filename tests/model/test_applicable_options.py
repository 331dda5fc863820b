"""Every engine option acts, is refused, or is warned of."""

import argparse

import pytest

from duplex import DuplexError
from duplex.backends.tts.local import PiperSpeaker
from duplex.models.personaplex.checkpoint import LM_FILE, MIMI_FILE, TOKENIZER_FILE
from duplex.options import engine_options
from duplex.runtime.load import load_model
from duplex_clients.cli.flags import add_model_arguments
from duplex_clients.cli.main import main
from tests.support.checkpoints import DATA, write_checkpoint, write_moshi
from tests.support.conversation import free_run

TUNING = {"device": "cuda", "dtype": "bfloat16", "window": "sliding", "cache_gb": 4, "host_cache_gb": 0}
TUNING |= {"cache_bits": 8, "weight_bits": 8, "batch_invariant": True, "window_s": 60}
FILES = {"tokenizer": TOKENIZER_FILE, "lm_weights": LM_FILE, "mimi_weights": MIMI_FILE, "config_path": "config.json"}


@pytest.fixture(autouse=True)
def no_piper_voice(monkeypatch):
    monkeypatch.setattr(PiperSpeaker, "prepare", lambda *arguments: None)


def loaded(name, **options):
    model = load_model(name and str(name), engine_options(options))
    model.close()
    return model


@pytest.mark.parametrize("model", ["seeded:tiny", "cascade", "maker/model", DATA / "tiny", None])
@pytest.mark.parametrize("option", [*FILES, "voices"])
@pytest.mark.parametrize("path", ["missing.safetensors", "weights/missing.safetensors"])
def test_a_missing_file_is_refused_whatever_the_model(model, option, path):
    with pytest.raises(DuplexError, match=f"{option} names '?{path}"):
        loaded(model, **{option: path})


def test_the_command_fails_on_missing_weights(tmp_path, capsys):
    arguments = [DATA / "user.wav", "-o", tmp_path / "o.wav", "--model=seeded:tiny", "--lm-weights=missing.safetensors"]
    assert main(["run", *map(str, arguments)]) == 1
    assert "missing.safetensors" in capsys.readouterr().err


def test_a_seeded_model_takes_the_weights_that_it_is_given(tmp_path):
    folder = write_checkpoint(tmp_path / "m", lambda file, tensors: {name: t * 0 for name, t in tensors.items()})
    model = loaded("seeded:tiny", device="cpu", max_sessions=1, lm_weights=folder / LM_FILE)
    assert not free_run(model, frames=[], voice=None).logits[0][0].any()
    with pytest.raises(DuplexError, match=r"layers\.3.* is missing"):
        loaded("seeded:small", device="cpu", lm_weights=folder / LM_FILE)


def test_the_cascade_warns_of_every_model_flag_that_it_cannot_use(tiny_folder, caplog):
    options = TUNING | {option: tiny_folder / file for option, file in FILES.items()}
    add_model_arguments(parser := argparse.ArgumentParser())
    usable = {"model", "max_sessions", "detector", "voices", "cpu_offload"}
    refused = {"lora", "lora_weight"}
    assert set(vars(parser.parse_args([]))) - usable - refused == set(options)
    loaded("cascade", **options)
    (warning,) = caplog.messages
    assert not [option for option in options if option not in warning]


def test_falling_back_to_the_cascade_warns_too(caplog):
    assert loaded(None, device="cpu", cache_gb=4).info.name == "cascade"
    assert caplog.messages == ["These options have no effect on the cascade, which runs on the CPU: cache_gb."]


def test_personaplex_voices_on_a_machine_that_falls_back_say_why_piper_wants_them():
    with pytest.raises(DuplexError, match=r"needs a GPU.*no Piper voice"):
        loaded(None, device="cpu", voices=DATA / "tiny" / "voices")


def test_options_that_act_give_no_warning(tiny_folder, caplog):
    loaded("cascade", device="cpu", max_sessions=3, llm_url="http://127.0.0.1:1/v1", llm_api_key="key")
    loaded(tiny_folder, device="cpu", max_sessions=2, window="sliding", voices=tiny_folder / "voices")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"llm_api_key": "secret"}, "llm_api_key has no effect without llm_url"),
        ({"max_sessions": 500, "cache_gb": 0.05}, "max_sessions is 500, but"),
        ({"voices": DATA.parents[1] / "model"}, "holds no voices"),
    ],
)
def test_an_option_that_cannot_act_is_warned_of(options, warning, caplog):
    loaded("seeded:tiny", **{"device": "cpu", "max_sessions": 1, **options})
    assert warning in caplog.text and "secret" not in caplog.text


def test_moshi_does_not_offer_voices_that_it_cannot_use(tmp_path, caplog):
    folder = write_moshi(tmp_path / "m")
    assert not loaded(folder, device="cpu", max_sessions=1, voices=folder / "voices").info.voices
    assert "one fixed voice" in caplog.text
