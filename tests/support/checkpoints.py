"""The conformance data, and checkpoint folders with seeded weights."""

import dataclasses
import json
import shutil
import wave
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.checkpoint import LM_FILE
from duplex.models.personaplex.load import load_personaplex
from duplex.models.personaplex.seeded import GEOMETRIES, seeded_tensor
from duplex.models.personaplex.shapes import lm_layout
from duplex.options import engine_options

DATA = Path(__file__).parents[1] / "data" / "conformance"
TINY = dict(np.load(DATA / "tiny.npz"))
PROMPT = str(TINY["prompt"])
with wave.open(str(DATA / "user.wav")) as file:  # not with PyAV, which the GPU tests do without
    USER = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
USER_FRAMES = list(USER.reshape(-1, FRAME_SAMPLES))
CONFORMING = {"prompt": PROMPT, "voice": "alto", "greedy": True, "realtime": False}


def write_checkpoint(folder, edit=lambda file, tensors: tensors, **config):
    """The tiny checkpoint with its two weight files. `edit` may change each file's tensors."""
    shutil.copytree(DATA / "tiny", folder)
    for file, shapes in json.loads((folder / "tensors.json").read_text()).items():
        tensors = {name: seeded_tensor(name, tuple(shape)) for name, shape in shapes.items()}
        save_file({name: tensor.contiguous() for name, tensor in edit(file, tensors).items()}, folder / file)
    return reconfigured(folder, **config)


def write_moshi(folder):
    """The tiny checkpoint in Moshi's shape: eight depth steps, and no persona."""
    layout = lm_layout(dataclasses.replace(GEOMETRIES["seeded:tiny"], depth_steps=8))

    def first_eight_steps(file, tensors):
        if file != LM_FILE:
            return tensors
        return {name: tensors[name][: stored.shape[0]] for name, stored in layout.items()}

    return write_checkpoint(folder, first_eight_steps, model_type="moshi", dep_q=8)


def reconfigured(folder, **config):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **config}))
    return folder


def load(name, **options):
    return load_personaplex(str(name), engine_options({"device": "cpu", "max_sessions": 6, **options}))
