"""The embedded chat model with 8-bit weights in onnxruntime, against 16-bit weights in PyTorch: speed and answers.

With --against, it times two models in turn, each up to the words that the voice needs for its first sound.
"""

import argparse
import os
import re
import statistics
import time

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in the model's own process

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from duplex.backends.llm.base import DEFAULT_PROMPT, ChatRequest, Finish
from duplex.backends.llm.embedded import ChatModel, TorchDecoder
from duplex.backends.llm.local import CHAT_MODEL
from duplex.backends.llm.narrow_decoder import NarrowDecoder
from duplex.backends.pretrained import pretrained

QUESTIONS = {
    "What is the capital of France?": "Paris",
    "Who wrote Hamlet?": "Shakespeare",
    "Which planet is the largest?": "Jupiter",
    "What language do they speak in Brazil?": "Portuguese",
    "What do bees make?": "honey",
    "What day comes after Monday?": "Tuesday",
    "Which ocean is the biggest?": "Pacific",
    "Who painted the Mona Lisa?": "Vinci",
    "What is the capital of Australia?": "Canberra",
    "Which gas do plants take in?": "dioxide",
}
MAX_TOKENS = 20
ROUNDS = 2


def answer(decoder, cache, question, stop):
    """Greedy tokens, with each step's log-probabilities and seconds."""
    tokens, steps, seconds = [], [], []
    while len(tokens) < MAX_TOKENS and stop not in tokens:
        began = time.perf_counter()
        logits = decoder.forward(cache, tokens[-1:] or question)
        seconds.append(time.perf_counter() - began)
        steps.append(logits.log_softmax(-1))
        tokens.append(int(logits.argmax()))
    return tokens, steps, seconds


class GenAiDecoder:
    """A folder from `python -m onnxruntime_genai.models.builder -p int8 -e cpu`. It has one cache, which is rewound."""

    def __init__(self, folder):
        import onnxruntime_genai as genai

        model = genai.Model(folder)
        self._generator = genai.Generator(model, genai.GeneratorParams(model))

    def fork(self, cache, length):
        if length:
            self._generator.rewind_to(length)

    def forward(self, cache, tokens):
        self._generator.append_tokens(tokens)
        return torch.tensor(self._generator.get_logits()).flatten()


def report(what, pairs):
    ours, theirs = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
    low, middle, high = (pick([a / b for a, b in pairs]) for pick in (min, statistics.median, max))
    print(f"{what}: {ours:.0f} ms against {theirs:.0f}; ratio {middle:.2f} ({low:.2f} to {high:.2f})")


def main(name, genai_folder):
    tokenizer, model = pretrained(AutoTokenizer, name), pretrained(AutoModelForCausalLM, name, dtype="auto").eval()
    narrow, wide = NarrowDecoder(model), GenAiDecoder(genai_folder) if genai_folder else TorchDecoder(model)
    system = [{"role": "system", "content": DEFAULT_PROMPT}]
    start = tokenizer.apply_chat_template(system, return_dict=False)
    caches = {decoder: decoder.fork(None, 0) for decoder in (narrow, wide)}
    for decoder, cache in caches.items():
        decoder.forward(cache, start)

    times, divergences, right, same = {"First token": [], "Later tokens": []}, [], [0, 0], 0
    for question, fact in QUESTIONS.items():
        messages = [*system, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)[len(start) :]
        runs = [answer(each, each.fork(caches[each], len(start)), prompt, tokenizer.eos_token_id) for each in caches]
        (tokens, steps, _), (wide_tokens, wide_steps, _) = runs
        times["First token"].append([seconds[0] for *_, seconds in runs])
        times["Later tokens"].append([statistics.median(seconds[1:]) for *_, seconds in runs])
        right = [count + (fact in tokenizer.decode(run[0])) for count, run in zip(right, runs, strict=True)]
        same += tokens == wide_tokens
        for at, (ours, theirs) in enumerate(zip(steps, wide_steps, strict=False)):
            if tokens[:at] == wide_tokens[:at]:
                divergences.append(float((theirs.exp() * (theirs - ours)).sum()))

    for what, pairs in times.items():
        report(what, pairs)
    print(f"Right answers of {len(QUESTIONS)}: {right[0]} against {right[1]}; {same} are the same word for word")
    print(f"Mean KL divergence over {len(divergences)} tokens: {statistics.mean(divergences):.4f}")


def first_clause(model, question):
    """The seconds to the answer's first word, and to the end of its first clause."""
    began, text, first = time.perf_counter(), "", None
    model.begin(1, ChatRequest([{"role": "system", "content": DEFAULT_PROMPT}, {"role": "user", "content": question}]))
    pieces = []
    while not (re.search(r"[,.!?;:]", text) or any(isinstance(piece, Finish) for piece in pieces)):
        pieces = model.advance(1)
        text += "".join(piece for piece in pieces if isinstance(piece, str))
        first = first or (text and time.perf_counter() - began)
    model.end(1)
    return first, time.perf_counter() - began


def race(names):
    models = [ChatModel(name, {}) for name in names]
    for model in models:
        model.warm_up(DEFAULT_PROMPT)
    times = {model: [] for model in models}
    for index, question in enumerate([*QUESTIONS] * ROUNDS):
        for model in models[:: (-1) ** index]:
            times[model].append(first_clause(model, question))
    for at, what in enumerate(("First word", "First clause")):
        report(what, [(ours[at], theirs[at]) for ours, theirs in zip(*times.values(), strict=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llm-model", default=CHAT_MODEL)
    parser.add_argument("--genai", metavar="DIR", help="the same model for onnxruntime-genai: then that is the peer")
    parser.add_argument("--against", metavar="MODEL", help="another chat model, to take turns with")
    arguments = parser.parse_args()
    if arguments.against:
        race([arguments.llm_model, arguments.against])
    else:
        main(arguments.llm_model, arguments.genai)
