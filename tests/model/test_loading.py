import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from duplex import DuplexError
from duplex.models.personaplex.checkpoint import LM_FILE, MIMI_FILE
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.shapes import lm_layout, mimi_layout
from duplex.models.personaplex.stepper import Stepper
from tests.support.checkpoints import DATA, TINY, USER_FRAMES, load, write_checkpoint, write_moshi
from tests.support.cli import duplex
from tests.support.conversation import free_run, step_through
from tests.support.hub import MockHub, files_of
from tests.support.meta import ShapesOnly, meta_network

PUBLISHED = json.loads((DATA / "personaplex-7b.tensors.json").read_text())


def refusal(folder, **options):
    with pytest.raises(DuplexError) as caught:
        load(folder, **options)
    assert "\n" not in caught.value.message
    return caught.value


def test_the_loader_takes_exactly_the_published_names_and_shapes():
    for file, layout in ((LM_FILE, lm_layout(Geometry())), (MIMI_FILE, mimi_layout(Geometry().mimi))):
        assert {name: list(stored.shape) for name, stored in layout.items()} == PUBLISHED[file]
    lm = ShapesOnly(PUBLISHED[LM_FILE])
    meta_network(lm=lm, mimi=ShapesOnly(PUBLISHED[MIMI_FILE]))
    assert {name for name in PUBLISHED[LM_FILE] if name.startswith("transformer.")} <= lm.names_read


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("out_norm.alpha"), "out_norm.alpha is missing"),
        (lambda tensors: tensors.update({"emb.3.weight": torch.zeros(5, 5)}), "emb.3.weight has shape [5, 5]"),
        (lambda tensors: tensors.update({"lora.a": torch.zeros(1)}), "lora.a is not part"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, named):
    def edit(file, tensors):
        if file == LM_FILE:
            change(tensors)
        return tensors

    assert named in refusal(write_checkpoint(tmp_path / "m", edit)).message


def test_a_truncated_file_says_to_download_it_again(tmp_path):
    file = write_checkpoint(tmp_path / "m") / LM_FILE
    file.write_bytes(file.read_bytes()[:-1000])
    assert f"{LM_FILE} is truncated" in refusal(file.parent).message


def test_an_architecture_that_is_not_ours_is_refused(tmp_path):
    assert "kv_repeat" in refusal(write_checkpoint(tmp_path / "m", kv_repeat=2)).message


def test_kyutais_split_and_older_names_load_the_same_model(tmp_path):
    def rename(file, tensors):
        renamed = {}
        for name, tensor in tensors.items():
            stem, joined, _ = name.partition(".self_attn.")
            if joined:
                side = "in" if "in_proj" in name else "out"
                for step, part in enumerate(tensor.chunk(16 if name.startswith("depformer") else 1)):
                    renamed[f"{stem}.self_attn.{side}_projs.{step}.weight"] = part.clone()
            else:
                renamed[name.replace("cluster_usage", "cluster_size").replace("embedding_sum", "embed_avg")] = tensor
        return renamed

    run = free_run(load(write_checkpoint(tmp_path / "m", rename)), frames=USER_FRAMES[:10])
    np.testing.assert_array_equal(run.tokens[:10], TINY["free_tokens"][:10])


def test_an_unused_codebook_entry_is_not_divided_by_zero(tmp_path):
    def unused(file, tensors):
        return {
            name: t.index_fill(0, torch.tensor(5), 0) if "cluster_usage" in name else t for name, t in tensors.items()
        }

    quantizer = load(write_checkpoint(tmp_path / "m", unused)).network.mimi.quantizer
    assert quantizer.decode(torch.full((1, 1, 8), 5)).isfinite().all()


def test_moshi_has_eight_depth_steps_and_no_persona(tmp_path):
    model = load(write_moshi(tmp_path / "m"))
    assert not model.info.takes_prompt
    with pytest.raises(DuplexError, match="one fixed voice"):
        model.prepare(None, "alto")
    stepper = Stepper(model)
    call = stepper.open(model.prepare("ignored", None), greedy=True)
    run = step_through(stepper, call, USER_FRAMES[:6])
    assert call.job.table.length == 6
    assert run.pcm[-1920:].any()


@pytest.mark.parametrize("option", ["cache_bits", "weight_bits"])
def test_eight_bits_change_the_logits_a_little(tiny, tiny_folder, option):
    exact, rounded = (free_run(model, frames=[]).logits[0][0] for model in (tiny, load(tiny_folder, **{option: 8})))
    assert 0 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
@pytest.mark.slow
def test_loading_holds_the_weights_once(tmp_path):
    script = """if True:
        import sys, torch
        from pathlib import Path
        from duplex.models.personaplex.shapes import Stored
        from duplex.models.personaplex.weights import WeightFile
        peak = lambda: int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        before, file = peak(), WeightFile(Path(sys.argv[1]))
        kept = [file.read(n, Stored(tuple(s), s[0]), torch.float32, "cpu") for n, s in file.shapes.items()]
        print((peak() - before) / sum(t.nbytes for t in kept))
    """
    from safetensors.torch import save_file

    save_file({f"w{i}": torch.ones(2048, 1024) for i in range(24)}, tmp_path / "w")
    assert float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "w"])) < 1.25


@pytest.mark.slow
def test_the_command_downloads_a_model_and_then_needs_no_hub(tiny_folder, tmp_path):
    with MockHub({"maker/open": files_of(tiny_folder)}) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}

        def run(model):
            arguments = DATA / "user.wav", "-o", tmp_path / "o.wav", "--voice=alto", "--model", model
            return duplex("run", *arguments, **environment)

        gated, first = run("maker/gated"), run("maker/open")
    offline = run("maker/open")
    (line,) = gated.stderr.splitlines()
    assert gated.returncode == 1 and "Accept its licence" in line and "HF_TOKEN" in line
    assert first.returncode == offline.returncode == 0, first.stderr + offline.stderr


def test_only_a_dead_cuda_context_is_fatal(tiny):
    assert tiny.is_fatal(torch.AcceleratorError("an illegal memory access was encountered"))
    assert tiny.is_fatal(RuntimeError("Triton Error [CUDA]: unspecified launch failure"))
    assert not tiny.is_fatal(torch.OutOfMemoryError("CUDA error: out of memory"))
    assert not tiny.is_fatal(RuntimeError("shape mismatch"))
