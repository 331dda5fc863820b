"""Adapters as people have them, and those that must be refused."""

import dataclasses
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from duplex import DuplexError, Engine
from duplex.models.personaplex.seeded import GEOMETRIES
from duplex.models.personaplex.shapes import lm_layout
from duplex.options import engine_options
from duplex.runtime.load import load_model
from tests.model.test_checkpoints import find, hub, refusal  # noqa: F401
from tests.support.adapters import edit_adapter, write_adapter
from tests.support.checkpoints import load, reconfigured, write_moshi

CPU, TINY = torch.device("cpu"), GEOMETRIES["seeded:tiny"]
MATRIX = "depformer.layers.1.self_attn.in_proj_weight"
FACTOR = "depformer.layers.1.self_attn.in_projs.5.lora_B.weight"


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters["boats"], tmp_path / "Zoë's run" / "checkpoint_000100" / "consolidated")


def change(place, model="seeded:tiny"):
    """What an adapter adds to one depth step's attention."""
    down, up = find(model, lora={"a": place}).adapters["a"].factors(MATRIX, 5, CPU)
    return up.T @ down


@pytest.fixture(scope="module")
def wanted(adapters):
    tensors = load_file(adapters["boats"] / "lora.safetensors")
    return 0.7 * tensors[FACTOR].float() @ tensors[FACTOR.replace("_B", "_A")].float()


def test_an_adapter_is_found_by_any_name_for_it(folder, hub, wanted, monkeypatch):  # noqa: F811
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.repositories["maker/boats"] = files | {f"step/{name}": data for name, data in files.items()}
    monkeypatch.setenv("HOME", str(folder.parent))
    local = [folder, f"{folder}/", folder.parent, folder / "lora.safetensors", "~/consolidated"]
    for place in [*local, "maker/boats", "hf://maker/boats/step/lora.safetensors"]:
        torch.testing.assert_close(change(place), wanted)
    (folder / "lora.safetensors").rename(folder / "mine.sft")
    torch.testing.assert_close(change(reconfigured(folder, lora_name="mine.sft")), wanted)


def test_factors_that_an_early_moshi_stacked_are_split_by_step(folder, wanted):
    def stack(tensors):
        for name in [name for name in tensors if "_projs.0." in name]:
            steps = [name.replace("_projs.0.", f"_projs.{step}.") for step in range(16)]
            tensors[name.replace("_projs.0.", "_proj.")] = torch.cat([tensors.pop(k) for k in steps if k in tensors])

    torch.testing.assert_close(change(edit_adapter(folder, stack)), wanted)


def test_with_no_config_the_rank_is_read_from_the_shapes_and_the_scaling_is_moshis(folder, wanted, caplog):
    (folder / "config.json").unlink()
    torch.testing.assert_close(change(folder), wanted / 0.7 * 2)
    assert "lora_scaling" in caplog.text


@pytest.mark.parametrize("config", ["beside", "config_path", "the model's", "lora_name"])
def test_a_merged_adapter_takes_its_scaling_from_where_moshis_server_would(tiny_folder, folder, wanted, config):
    model, settings = (
        shutil.copytree(tiny_folder, folder.parent / "model"),
        json.loads((folder / "config.json").read_text()),
    )
    options = {"lora_weight": folder / "lora.safetensors"}
    if config != "beside":
        (folder / "config.json").unlink()
        reconfigured(model, **settings)
    if config == "config_path":
        options["config_path"], model = model / "config.json", tiny_folder
    if config == "lora_name":
        shutil.copy(options.pop("lora_weight"), reconfigured(model, lora_name="mine.sft") / "mine.sft")
    stored = lm_layout(TINY)[MATRIX]
    tuned, base = (
        each.lm.read(MATRIX, stored, torch.float32, CPU) for each in (find(model, **options), find(tiny_folder))
    )
    torch.testing.assert_close((tuned - base).chunk(8)[5], wanted)


def test_an_adapter_for_moshi_fits_moshi_and_is_doubted_on_personaplex(tmp_path, folder, caplog):
    moshi = write_moshi(tmp_path / "moshi")
    adapter = write_adapter(tmp_path / "eight", geometry=dataclasses.replace(TINY, depth_steps=8))
    assert change(adapter, moshi).any() and not caplog.messages
    assert change(adapter).any() and "Moshi's 8 depth steps" in caplog.text
    assert re.search(r"\.(8|9|1\d)\.\S*weight is not part of", refusal(moshi, lora={"a": folder}).message)


FAULTS = {
    "missing": (lambda tensors: tensors.pop(FACTOR), f"{FACTOR} is missing"),
    "rank": (lambda tensors: tensors.update({FACTOR: torch.zeros(192, 8)}), f"{FACTOR} has shape [192, 8] instead of"),
    "a norm": (lambda tensors: tensors.update({"out_norm.alpha": torch.ones(1, 1, 128)}), "out_norm.alpha is not"),
    "vocabulary": (lambda tensors: tensors.update({"text_emb.weight": torch.ones(9, 128)}), "text_emb.weight has"),
    "diverged": (lambda tensors: tensors[FACTOR][0].fill_(torch.nan), f"{FACTOR} holds numbers that are not finite"),
    "empty": (lambda tensors: tensors.clear(), "is not a LoRA adapter"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("option", ["lora", "lora_weight"])
def test_an_adapter_that_does_not_fit_is_refused_with_the_tensor_named(folder, fault, option):
    edit, said = FAULTS[fault]
    edit_adapter(folder, edit)
    error = refusal("seeded:tiny", load, **{option: {"a": folder} if option == "lora" else folder})
    assert error.code == "invalid_model" and said in error.message and str(folder) in error.message


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"lora_rank": 32}, "lora_A.weight has shape [19, "),
        ({"lora_scaling": "2"}, "lora_scaling"),
        ({"lora_scaling": 0}, "lora_scaling"),
        ({"num_heads": 8}, "num_heads 8"),
    ],
)
def test_a_config_that_contradicts_the_tensors_or_the_model_is_refused(folder, config, said):
    assert said in refusal("seeded:tiny", lora={"a": reconfigured(folder, **config)}).message


def test_a_wrong_place_is_explained_before_the_model_is_fetched(folder, tiny_folder, hub, monkeypatch):  # noqa: F811
    def said(place):
        return refusal("maker/gated", lora={"a": place}).message

    monkeypatch.chdir(folder.parents[1])
    assert "checkpoint_000100/consolidate is missing" in said("checkpoint_000100/consolidate")
    assert "such as checkpoints/checkpoint_001000" in said(".")
    assert "not a safetensors file" in said(folder / "config.json")
    assert "not a LoRA adapter" in refusal("seeded:tiny", lora={"a": tiny_folder / "model.safetensors"}).message
    assert "--lora NAME=" in refusal(folder).message
    (folder / "lora.safetensors").rename(folder / "consolidated.safetensors")
    assert "pass it as --model" in said(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"lora": "a=b"},
        {"lora": {"": "b"}},
        {"lora": {"a b": "c"}},
        {"lora": {"a": ""}},
        {"lora": {"a": "b"}, "lora_weight": "c"},
    ],
    ids=str,
)
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(DuplexError, match="lora"):
        Engine("seeded:tiny", **options)


def test_an_adapter_cannot_take_the_models_name(folder):
    assert "own name" in refusal("seeded:tiny", lora={"seeded:tiny": folder}).message


@pytest.mark.parametrize("options", [{"lora": {"a": "b"}}, {"lora_weight": "b"}], ids=str)
def test_the_cascade_refuses_adapters_and_never_stands_in_for_a_model_that_has_some(options):
    for name, more in [("cascade", {}), (None, {"tts_url": "http://127.0.0.1:1"})]:
        with pytest.raises(DuplexError, match="The cascade takes no adapter"):
            load_model(name, engine_options(options | more))
    with pytest.raises(DuplexError, match="The adapter b is missing"):
        load_model(None, engine_options(options))
