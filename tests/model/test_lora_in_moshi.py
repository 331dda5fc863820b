"""The `moshi` package makes an adapter, names its tensors, loads it and runs it. Duplex must give the same logits."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import CODES, initial_frame, to_columns
from tests.support.checkpoints import USER_FRAMES, load, write_moshi
from tests.support.conversation import step_through

pytestmark = pytest.mark.slow
os.environ.setdefault("NO_TORCH_COMPILE", "1")


def moshi_lm(base, config, **options):
    loaders = pytest.importorskip("moshi.models.loaders", reason="`make test-slow` installs moshi")
    keys = {key: value for key, value in config.items() if key not in ("model_type", "mimi_config_name")}
    return loaders.get_moshi_lm(base / "model.safetensors", keys, dtype=torch.float32, **options)


@torch.no_grad()
def fine_tune(base, folder, rank, scaling, ft_embed):
    """Noise in place of training, in the parameters that moshi-finetune trains and saves."""
    config = json.loads((base / "config.json").read_text()) | {"lora": True, "lora_rank": rank, "lora_scaling": scaling}
    torch.manual_seed(rank)
    trained = {
        name: (parameter + 0.05 * torch.randn_like(parameter)).bfloat16()
        for name, parameter in moshi_lm(base, config).named_parameters()
        if "lora" in name or (ft_embed and "emb" in name)
    }
    folder.mkdir()
    save_file(trained, folder / "lora.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return config


def our_logits(model, lora):
    """The columns of a sampled call, and the logits of its steps. A clip, unlike a .pt voice, is all tokens."""
    stepper, takes_persona = Stepper(model), model.network.geometry.takes_persona
    persona = model.prepare("You sell boats.", "alto.wav" if takes_persona else None)
    call = stepper.open(persona, seed=1, lora=lora)
    stepper.prefill([call])
    run = step_through(stepper, call, [None] * takes_persona + USER_FRAMES[:8])
    frames = np.concatenate([persona.frames, call.stream.tape.recent])
    frames[0] = initial_frame(model.network.geometry.text_card)
    columns = to_columns(np.concatenate([frames[:1], frames]))
    # The last step predicts a column that is not complete.
    return torch.from_numpy(columns.T)[None], np.stack([np.concatenate(step) for step in run.logits[:-1]])


@torch.no_grad()
def moshis_logits(lm, columns):
    hidden, text = lm.forward_text(columns[..., :-1])
    codes = lm.forward_depformer_training(columns[..., 1:], hidden)
    return torch.cat([text[0, 0], *codes[0, :CODES]], 1).numpy()


@pytest.mark.parametrize("kind", ["personaplex", "moshi"])
def test_the_logits_are_those_of_moshis_own_lora_code(kind, tiny_folder, tmp_path):
    base = tiny_folder if kind == "personaplex" else write_moshi(tmp_path / "moshi")
    settings = {"plain": (8, 2.0, False), "embedded": (20, 0.6, True)}
    configs = {name: fine_tune(base, tmp_path / name, *each) for name, each in settings.items()}
    side_by_side = load(base, lora={name: tmp_path / name for name in settings})
    for name, config in configs.items():
        file = tmp_path / name / "lora.safetensors"
        for fused, model in ((False, side_by_side), (True, load(base, lora_weight=file))):
            columns, ours = our_logits(model, None if fused else name)
            theirs = moshis_logits(moshi_lm(base, config, lora_weights=file, fuse_lora=fused), columns)
            np.testing.assert_allclose(ours, theirs[-len(ours) :], atol=2e-4)
        untuned = moshis_logits(moshi_lm(base, config | {"lora": False}), columns)
        assert np.abs(ours - untuned[-len(ours) :]).mean() > 0.1
