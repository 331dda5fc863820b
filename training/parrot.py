"""Trains the parrot, on a CPU, from a checkout of github.com/Jakobovski/free-spoken-digit-dataset:

    python -m training.parrot FSDD

It learns from takes 10 to 49, and reports on takes 5 to 9. Takes 0 to 4 are never read.
`moshi` does the model's arithmetic, so that the weights are a check on ours.
"""

import argparse
import json
import string
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from moshi.models.lm import LMModel
from moshi.models.lm_utils import _delay_sequence
from moshi.models.loaders import _lm_kwargs
from moshi.utils.compile import no_compile
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from torch import Tensor, nn

from duplex.frames import FRAME_MS, Tokens
from duplex.models.personaplex.checkpoint import PARROT
from duplex.models.personaplex.text import Tokenizer
from duplex.prefill.columns import CARD, CODES, EPAD, PAD, SILENCE, SINE, STREAMS, TEXT, USER
from duplex.prefill.persona import SYSTEM_TAG, voice_from_codes
from training.conversations import PATIENCE, UNMARKED, VOICE_SAMPLE, WINDOW, WORDS, Conversations, Example
from training.sounds import Studio, quick_arithmetic, read_fsdd

SIZES = _lm_kwargs | {
    "dim": 128,
    "num_heads": 4,
    "num_layers": 6,
    "context": WINDOW,
    "text_card": 4 + len(WORDS) + 1,  # EPAD, BOS, EOS, PAD, the words and the system tag
    "depformer_dim": 32,
    "depformer_dim_feedforward": 192,
    "depformer_num_heads": 1,
    "depformer_num_layers": 1,
}
FILES = {"tokenizer_name": "tokenizer.model", "mimi_name": "hf://kyutai/mimi/model.safetensors"}
HINT_LAYERS = (0, 2, 2, 3, 3, 3, 3, 2, 3, 5)  # after which each hint is asked for
LINES, STEPS = 40, 5000
SHAPES = [(16, 128), (16, 128), (8, WINDOW)]  # of batches, in turn. Attention makes long conversations dear
SOUNDED_FRAMES = 128  # of a batch, that train the depth transformer. It only has to memorise the words


def write_tokenizer(path: Path) -> Tokenizer:
    """One token for each word, whatever its case and punctuation."""
    changes = {each: each.lower() for each in string.ascii_uppercase} | dict.fromkeys('.,!?;:"()-\n\t', " ")
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as rules, path.open("wb") as model:
        rules.writelines(f"{ord(old):X}\t{ord(new):X}\n" for old, new in changes.items())
        rules.flush()
        SentencePieceTrainer.train(
            sentence_iterator=iter([*WORDS, SYSTEM_TAG]),
            model_writer=model,
            model_type="word",
            vocab_size=SIZES["text_card"],
            character_coverage=1,
            pad_id=PAD,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    return Tokenizer(path)


class CodeEmbedding(nn.Module):
    """Embeds a code by the codec's own vector for it, so that codes which sound alike begin alike, even unseen ones.

    A free table would memorise the few takes that there are. `Parrot.save` turns this into an ordinary table.
    """

    def __init__(self, codebook: Tensor, project: nn.Module) -> None:
        super().__init__()
        self.vectors, self.project = F.pad(codebook, (0, 0, 0, 1)), project  # the initial token has no vector

    def forward(self, codes: Tensor) -> Tensor:
        return F.embedding(codes, self.project(self.vectors))


def code_embeddings(codebooks: Tensor) -> list[CodeEmbedding]:
    """For one speaker. The codec sums its seven acoustic vectors, so they share a projection."""
    semantic, acoustic = codebooks[0], codebooks[1:]
    _, spread, axes = torch.pca_lowrank(acoustic.flatten(0, 1), 96, center=False)
    acoustic = acoustic @ axes / spread.sqrt()  # half whitened: its weaker axes are mostly rounding
    first, rest = nn.Linear(semantic.shape[1], SIZES["dim"], bias=False), nn.Linear(96, SIZES["dim"], bias=False)
    later = [CodeEmbedding(book / acoustic.sum(0).std(), rest) for book in acoustic]
    return [CodeEmbedding(semantic / semantic.std(), first), *later]


def to_columns(frames: Tensor, lm: LMModel) -> Tensor:
    """[batch, frames, 17] -> [batch, 17, frames], with `moshi`'s delays. Frame 0 gives way to the initial tokens."""
    initial = lm._get_initial_token().expand(len(frames), -1, -1)
    return torch.cat([initial, _delay_sequence(lm.delays, frames[:, 1:].transpose(1, 2), initial)], 2)


class Parrot(nn.Module):
    def __init__(self, codebooks: Tensor) -> None:
        super().__init__()
        self.lm = LMModel(**SIZES)
        self.lm.emb = nn.ModuleList([*code_embeddings(codebooks), *code_embeddings(codebooks)])
        nn.init.normal_(self.lm.text_emb.weight, std=1.5)
        self.hints = nn.ModuleList(nn.Linear(SIZES["dim"], 10) for _ in HINT_LAYERS)  # they are not saved
        self._outputs: dict[nn.Module, Tensor] = {}
        for layer in self.lm.transformer.layers:
            layer.register_forward_hook(lambda layer, _, output: self._outputs.update({layer: output}))

    def losses(self, batch: Example) -> tuple[dict[str, Tensor], Tensor]:
        """Each loss, and whether each of the words that it should say is its likeliest."""
        frames, wanted, hints = map(torch.from_numpy, batch)
        columns = to_columns(frames, self.lm)
        inputs, following, wanted = columns[..., :-1].clone(), columns[..., 1:], wanted[:, 1:]
        if self.training:  # so that it leans on no one code
            lost = torch.rand(inputs.shape) < torch.tensor([0, *[0.02] * CODES, 0.1, 0.05, *[0.15] * 6])[:, None]
            inputs[lost] = CARD
        hidden, text = self.lm.forward_text(inputs)
        text = text[:, 0].float()

        is_word = wanted > PAD
        each = F.cross_entropy(text.transpose(1, 2), wanted, reduction="none")
        losses = {"word": each[is_word].mean(), "timing": 10 * each[~is_word].mean()}
        for index, (head, hint) in enumerate(zip(self.hints, hints[:, :-1].unbind(2), strict=True)):
            marked = self._outputs[self.lm.transformer.layers[HINT_LAYERS[index]]][hint != UNMARKED]
            guesses = head(F.rms_norm(marked, [SIZES["dim"]])).float()
            losses[f"hint{index}"] = F.cross_entropy(guesses, hint[hint != UNMARKED])

        # Mostly frames with speech in them, and none of the persona's.
        speaking = (following[:, 1] != SILENCE[0]) | (following[:, 2] != SILENCE[1]) | (inputs[:, TEXT] == EPAD)
        chances = (following[:, USER.start] != SINE[0]) * (0.15 + speaking)
        chosen = torch.multinomial(chances.flatten(), SOUNDED_FRAMES)
        codes = following.transpose(0, 1).flatten(1)[None, :, chosen]
        logits = self.lm.forward_depformer_training(codes, hidden.flatten(0, 1)[None, chosen])
        losses["sound"] = F.cross_entropy(logits.flatten(0, 2).float(), codes[0, 1 : 1 + CODES].flatten())
        return losses, (text.argmax(-1) == wanted)[is_word]

    @torch.no_grad()
    def save(self, folder: Path, words: Mapping[str, Mapping[str, Tokens]]) -> None:
        """As PersonaPlex is stored: with eight more depth steps, for the user's codes, which nothing runs."""
        stored = LMModel(**SIZES | {"dep_q": 2 * CODES})
        tensors = {name: torch.zeros_like(each) for name, each in stored.state_dict().items()}
        tensors |= {name: each for name, each in self.lm.state_dict().items() if name in tensors}
        tensors = {name: each.half() for name, each in tensors.items()}
        for index, embedding in enumerate(self.lm.emb):  # most of the weights, so they get a byte each
            tensors[f"emb.{index}.weight"] = embedding(torch.arange(CARD + 1)).to(torch.float8_e4m3fn)
        save_file(tensors, folder / "model.safetensors")
        config = {"model_type": "personaplex", **SIZES, "dep_q": 2 * CODES, **FILES, "silence_ms": PATIENCE * FRAME_MS}
        (folder / "config.json").write_text(json.dumps(config) + "\n")

        stored.load_state_dict(tensors)
        (folder / "voices").mkdir(exist_ok=True)
        for voice, codes in words.items():
            sample = np.concatenate([codes[word] for word in VOICE_SAMPLE])
            torch.save(pt_voice(stored, voice_from_codes(sample).frames), folder / "voices" / f"{voice}.pt")


def pt_voice(lm: LMModel, frames: Tokens) -> dict[str, Tensor]:
    """NVIDIA's format: all columns but the last embedded, and a ring that holds the last and the start of the next."""
    columns = to_columns(torch.from_numpy(np.concatenate([frames, frames[-1:]]))[None], lm)
    count, ring = len(frames) - 1, torch.zeros(1, STREAMS, 4, dtype=torch.int64)
    ring[..., [count % 4, (count + 1) % 4]] = columns[..., count:]
    embedded = sum(table(tokens[:count]) for table, tokens in zip([lm.text_emb, *lm.emb], columns[0], strict=True))
    return {"embeddings": embedded[:, None, None], "cache": ring}


def train(parrot: Parrot, conversations: Conversations, held_out: Conversations, steps: int) -> None:
    matrices = {each for each in parrot.lm.transformer.parameters() if each.dim() == 2}
    optimizers = [
        torch.optim.Muon(
            [each for each in parrot.parameters() if each in matrices], 4e-3, 0.1, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(
            [each for each in parrot.parameters() if each not in matrices], 5e-3, (0.9, 0.98), fused=True
        ),
    ]

    def rate(step: int) -> float:
        return min((step + 1) / 50, 1, (steps - step) / (0.7 * steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    checks, began = [held_out.batch(32, WINDOW) for _ in range(4)], time.monotonic()
    for step in range(1, steps + 1):
        with quick_arithmetic():
            losses, _ = parrot.train().losses(conversations.batch(*SHAPES[step % len(SHAPES)]))
        sum(losses.values()).backward()
        nn.utils.clip_grad_norm_(parrot.parameters(), 1)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 250 == 0:
            with torch.no_grad(), quick_arithmetic():
                right = torch.cat([parrot.eval().losses(batch)[1] for batch in checks]).float().mean()
            shown = ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
            print(f"Step {step}, {time.monotonic() - began:.0f} s: {right:.1%} of held-out words. {shown}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fsdd", type=Path)
    parser.add_argument("--out", type=Path, default=PARROT, help="default: the package's own parrot")
    arguments = parser.parse_args()
    recordings, held_out = read_fsdd(arguments.fsdd, range(10, 50)), read_fsdd(arguments.fsdd, range(5, 10))
    arguments.out.mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(arguments.out / FILES["tokenizer_name"])

    studio = Studio(np.random.default_rng(0))
    lines = studio.lines(recordings + studio.synthetic_callers(12), LINES), studio.lines(held_out, 2)
    words = studio.agent_words(WORDS)

    torch.manual_seed(0)
    parrot = Parrot(studio.codebooks)
    with no_compile():
        train(parrot, *(Conversations(each, words, tokenizer, np.random.default_rng(0)) for each in lines), STEPS)
    parrot.save(arguments.out, words)


if __name__ == "__main__":
    main()
