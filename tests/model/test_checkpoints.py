"""Checkpoints as people have them: renamed, fine-tuned, cached, damaged, or with another codec."""

import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import MimiConfig, MimiModel

from duplex import DuplexError
from duplex.models.personaplex.checkpoint import LM_FILE, MIMI_FILE, TOKENIZER_FILE, find_checkpoint
from duplex.models.personaplex.geometry import MimiGeometry
from duplex.models.personaplex.weights import WeightFile
from duplex.options import engine_options
from tests.support.checkpoints import TINY, USER, USER_FRAMES, load, reconfigured, write_moshi
from tests.support.conversation import free_run
from tests.support.hub import GATED, MockHub, files_of
from tests.support.real_codec import decoded


def find(name, **options):
    return find_checkpoint(str(name), engine_options(options))


def refusal(name, attempt=find, **options):
    with pytest.raises(DuplexError) as caught:
        attempt(name, **options)
    assert "\n" not in caught.value.message
    return caught.value


def assert_is_the_tiny_model(name, **options):
    run = free_run(load(name, **options), frames=USER_FRAMES[:4])
    np.testing.assert_array_equal(run.tokens[:4], TINY["free_tokens"][:4])


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    with MockHub({"maker/tiny": files_of(tiny_folder)}) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


# What a config names


def test_files_are_found_under_the_names_in_the_config(folder):
    names = {"moshi_name": LM_FILE, "mimi_name": MIMI_FILE, "tokenizer_name": TOKENIZER_FILE}
    for key, file in names.items():
        (folder / file).rename(folder / key)
        (folder / file).write_text("not this one")
    assert_is_the_tiny_model(reconfigured(folder, **{key: key for key in names}))


def test_a_config_can_name_a_file_in_another_repository(folder, hub):
    (folder / TOKENIZER_FILE).unlink()
    found = find(reconfigured(folder, tokenizer_name=f"hf://maker/tiny/{TOKENIZER_FILE}"))
    assert found.tokenizer.read_bytes() == hub.repositories["maker/tiny"][TOKENIZER_FILE]


@pytest.mark.parametrize(
    ("config", "named"),
    [({"moshi_name": "tuned.safetensors"}, "tuned.safetensors is missing"), ({"mimi_name": 3}, "mimi_name to 3")],
)
def test_a_wrong_name_in_the_config_is_refused(folder, config, named):
    assert named in refusal(reconfigured(folder, **config)).message


@pytest.mark.parametrize(
    ("file", "lora"), [(LM_FILE, True), ("consolidated.safetensors", True), ("consolidated.safetensors", False)]
)
def test_a_merged_fine_tune_loads(folder, file, lora):
    (folder / LM_FILE).rename(folder / file)
    assert_is_the_tiny_model(reconfigured(folder, lora=lora, lora_rank=128, lora_scaling=2.0))


def test_an_adapter_beside_the_weights_is_refused_rather_than_left_out(folder):
    (folder / "lora.safetensors").touch()
    assert "adapter (lora.safetensors)" in refusal(reconfigured(folder, lora=True)).message
    assert "mine.sft is missing" in refusal(reconfigured(folder, lora_name="mine.sft")).message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_config_is_read_as_editors_save_it(folder, encoding):
    config = reconfigured(folder, context=77) / "config.json"
    config.write_bytes(config.read_text().encode(encoding))
    assert find(folder).geometry.temporal.context == 77


# The hub and its cache


@pytest.mark.parametrize("outage", ["offline", "expired_token"])
def test_a_downloaded_model_with_no_config_starts_without_the_hub(hub, tmp_path, monkeypatch, outage):
    moshi = write_moshi(tmp_path / "moshi")
    files = {name: (moshi / name).read_bytes() for name in (LM_FILE, MIMI_FILE, TOKENIZER_FILE)}
    hub.repositories["maker/moshi"] = files
    for name in files:  # as snapshot_download does: it never asks for a file that is not there
        huggingface_hub.hf_hub_download("maker/moshi", name)
    del hub.repositories["maker/moshi"]
    hub.refusal = (401, None, "Invalid credentials in Authorization header")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline")
    found = find("maker/moshi")
    assert found.tokenizer.read_bytes() == files[TOKENIZER_FILE] and not found.geometry.takes_persona


def test_a_model_that_was_never_downloaded_does_not_start_offline(hub, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert refusal("maker/tiny").code == "download_failed"
    assert not caplog.messages


@pytest.mark.parametrize(
    ("answer", "code", "advice"),
    [
        (GATED, "model_gated", "Accept its licence"),
        ((403, "GatedRepo", "Your request to access this model is awaiting a review."), "model_gated", "licence"),
        ((401, None, "Invalid credentials in Authorization header"), "model_gated", "current token"),
        ((401, None, 'User Access Token "laptop" is expired'), "model_gated", "current token"),
        ((403, None, "Enable access to gated repositories in your token settings."), "model_gated", "current token"),
        ((403, None, "Blocked by policy"), "model_gated", "proxy"),
        ((401, "RepoNotFound", "Repository not found"), "unknown_model", "Check the name"),
    ],
)
def test_a_refusal_keeps_the_hubs_reason(hub, answer, code, advice):
    hub.refusal = answer
    error = refusal("maker/other")
    assert error.code == code and advice in error.message and answer[2] in error.message
    assert ("Accept its licence" in error.message) == (answer[1] == "GatedRepo")


@pytest.mark.parametrize("file", [LM_FILE, MIMI_FILE, "config.json", "mimi_config.json", "voices.tgz"])
@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_damaged_cached_file_is_named_and_the_advice_works(hub, file, kept_bytes):
    find("maker/tiny")
    blob = Path(huggingface_hub.try_to_load_from_cache("maker/tiny", file)).resolve()
    blob.write_bytes(blob.read_bytes()[:kept_bytes])
    message = refusal("maker/tiny", load).message
    assert f"/{file} " in message and f"Delete {blob} " in message
    blob.unlink()
    find("maker/tiny")
    assert blob.read_bytes() == hub.repositories["maker/tiny"][file]


# Another codec


@pytest.fixture(scope="module")
def transformers_codec(tmp_path_factory):
    """A small random codec that transformers made and saved, and what it does with the conformance recording."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "upsample_groups": 48, "num_filters": 4, "intermediate_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 2, "sliding_window": 20}
    sizes |= {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "num_quantizers": 8}
    peer = MimiModel(MimiConfig(**sizes, layer_scale_initial_scale=1.0, initializer_range=0.3)).eval()
    for name, buffer in peer.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_()
    folder = tmp_path_factory.mktemp("codec")
    peer.save_pretrained(folder)
    with torch.inference_mode():
        codes = peer.encode(torch.from_numpy(USER)[None, None]).audio_codes
        return folder, codes[0].T.numpy(), peer.decode(codes).audio_values[0, 0].numpy()


@pytest.mark.parametrize("given_as", ["folder", "file", "hub"])
def test_a_codec_in_transformers_layout_replaces_the_models(transformers_codec, tiny_folder, hub, given_as):
    folder, codes, audio = transformers_codec
    hub.repositories["maker/codec"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    codec = {"folder": folder, "file": folder / LM_FILE, "hub": "maker/codec"}[given_as]
    model = load(tiny_folder if given_as == "file" else "seeded:tiny", mimi_weights=codec)
    assert len(np.unique(codes)) > 50
    np.testing.assert_array_equal(model.encode_clip(USER), codes)
    np.testing.assert_allclose(decoded(model.network.mimi, codes[None], 5)[0], audio, atol=1e-4 * np.abs(audio).max())


def test_a_codec_in_kyutais_layout_comes_from_a_file_or_from_a_models_repository(tiny_folder, tiny, hub):
    for codec in (tiny_folder / MIMI_FILE, "maker/tiny"):
        found = find("seeded:7b" if codec == "maker/tiny" else "seeded:small", mimi_weights=codec)
        assert found.geometry.mimi == tiny.network.geometry.mimi
        assert isinstance(found.mimi, WeightFile)
    assert huggingface_hub.try_to_load_from_cache("maker/tiny", LM_FILE) is None


def test_a_bare_file_of_the_published_width_gets_the_published_sizes(tmp_path):
    save_file({"downsample.conv.conv.conv.weight": torch.zeros(512, 1, 1)}, tmp_path / "mimi.safetensors")
    assert find("seeded:tiny", mimi_weights=tmp_path / "mimi.safetensors").geometry.mimi == MimiGeometry()


def test_a_codec_that_we_do_not_implement_is_refused(transformers_codec, tiny_folder, tmp_path):
    folder = shutil.copytree(transformers_codec[0], tmp_path / "codec")
    assert "use_causal_conv" in refusal("seeded:tiny", mimi_weights=reconfigured(folder, use_causal_conv=False)).message
    assert "does not hold Mimi" in refusal("seeded:tiny", mimi_weights=tiny_folder / LM_FILE).message
