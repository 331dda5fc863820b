"""How often each way of searching a folder has the right passage among three, and how long it takes.

The folder is two public FAQs, a file to each entry, from a checkout of github.com/ML-Recipes/BERT-FAQ: StackFAQ (Karan
and Šnajder, 2018), whose questions people reworded, and CovidFAQ (Poliak and others, 2020), with the public's own.
This manual is added, to make over 300 pages. Entries are split into a half to tune on and a half to test on.
Needs `pip install bm25s PyStemmer`.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import bm25s
import numpy as np
import Stemmer

from duplex.agent.knowledge import MAX_FOUND, Libraries
from duplex.backends.embedder import Embedder, unit

SPOKEN = 75  # questions from each set
WINDOW = 510  # tokens that the model has positions for, less its two marks


def stack_faq(checkout):
    """Each entry's heading, answer and questions."""
    for thread in ElementTree.parse(checkout / "data/StackFAQ/stackExchange-FAQ.xml").getroot():
        heading, answers, questions = (
            [" ".join(each.text.split()) for each in thread.iter(tag)] for tag in ("question", "answer", "rephr")
        )
        yield heading[0], "\n\n".join(answers), [question for question in questions if question != "*"]


def covid_faq(checkout):
    headings, questions = {}, defaultdict(list)
    for pair in json.loads((checkout / "data/CovidFAQ/query_answer_pairs.json").read_bytes()):
        if pair["query_type"] == "faq":
            headings[pair["answer"]] = " ".join(pair["question"].split())
        else:
            questions[pair["answer"]].append(pair["question"].strip())
    return [(heading, answer, questions[answer]) for answer, heading in headings.items()]


def write_folder(checkout, folder, part):
    """For each set, the questions of that part, with the files that answer each."""
    sets = {}
    shutil.copytree(Path(__file__).parents[1] / "docs", folder / "manual", ignore=shutil.ignore_patterns("*.png"))
    for name, read in (("StackFAQ", stack_faq), ("CovidFAQ", covid_faq)):
        right, tuned = defaultdict(set), set()
        for number, (heading, answer, questions) in enumerate(read(checkout)):
            (folder / f"{name}-{number}.md").write_text(f"# {heading}\n\n{answer}\n", "utf-8")
            for question in questions:
                right[question].add(f"{name}-{number}.md")
            tuned.update(questions if number % 2 else ())
        sets[name] = {question: files for question, files in right.items() if (question in tuned) == (part == "tune")}
    return sets


def spoken(sets, cache):
    """A sample of each set, said by the cascade's voice and heard by its transcriber."""
    samples = {name: random.Random(0).sample(sorted(questions), SPOKEN) for name, questions in sets.items()}
    heard = json.loads(cache.read_bytes()) if cache.exists() else {}
    if missing := [question for sample in samples.values() for question in sample if question not in heard]:
        from duplex.backends.stt.base import Hints
        from duplex.backends.stt.recognizer import WHISPER, load
        from duplex.backends.tts.local import download_voice
        from duplex.backends.tts.piper import Piper

        piper, voice, whisper = Piper(), download_voice("ljspeech"), load(WHISPER)
        for question in missing:
            heard[question] = whisper.hear(piper.speak(voice, question, seed=0)[0], Hints("en")).text
            cache.write_text(json.dumps(heard, indent=1))
    return {
        f"{name}, {how}": [(heard[each] if how == "spoken" else each, sets[name][each]) for each in sample]
        for how in ("spoken", "typed")
        for name, sample in samples.items()
    }


def keywords(passages):
    options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "return_ids": False, "show_progress": False}
    index = bm25s.BM25()
    index.index(bm25s.tokenize([passage.text for passage in passages], **options), show_progress=False)
    return lambda question: index.get_scores(bm25s.tokenize(question, **options)[0] or ["-"])


def late_chunks(passages, embedder):
    """Each page goes through the model whole, or in as few windows as hold it, and each passage pools its tokens."""
    first, last = embedder.tokenizer.encode("").ids
    windows = []  # each has the page, and then the tokens of its heading and of each body
    for passage in passages:
        heading, body = (embedder.tokenizer.encode(part).ids[1:-1] for part in passage.text.split("\n", 1))
        if not windows or windows[-1][0] != passage.source or sum(map(len, windows[-1][1])) + len(body) > WINDOW:
            windows.append((passage.source, [heading]))
        windows[-1][1].append(body)
    vectors = []
    for _, parts in windows:
        states = embedder.states([first, *(token for part in parts for token in part), last])
        heading, *bodies = np.split(states[1:-1], np.cumsum([len(part) for part in parts[:-1]]))
        vectors += [unit(np.concatenate([heading, body]).mean(0)) for body in bodies]
    return np.stack(vectors)


def methods(knowledge):
    passages, embedder = knowledge.passages, Embedder()
    bm25, late = keywords(passages), late_chunks(passages, embedder)
    plain = np.stack([embedder.embed(passage.text) for passage in passages])
    scorers = {
        "keywords (BM25)": bm25,
        "plain chunks": lambda question: plain @ embedder.embed(question),
        "late chunking": lambda question: late @ embedder.embed(question),
        "plain chunks and keywords": lambda question: plain @ embedder.embed(question) + 0.01 * bm25(question),
    }
    return {
        name: lambda question, score=score: [passages[at] for at in np.argsort(-score(question))[:MAX_FOUND]]
        for name, score in scorers.items()
    } | {"Duplex": knowledge.search}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--part", choices=("tune", "test"), default="test")
    parser.add_argument("--spoken", type=Path, metavar="JSON", help="speak the questions, and keep transcripts here")
    parser.add_argument("--unrelated", type=Path, metavar="TXT", help="turns that should find nothing, one to a line")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        sets = write_folder(arguments.checkout, Path(folder), arguments.part)
        words = sum(len(path.read_text("utf-8").split()) for path in Path(folder).rglob("*.md"))
        started = time.thread_time()
        knowledge = Libraries().open(folder)
    print(f"{words} words, {len(knowledge.passages)} passages, indexed in {time.thread_time() - started:.1f} s of CPU")
    columns = {f"all {name}, typed": list(questions.items()) for name, questions in sets.items()}
    columns = (spoken(sets, arguments.spoken) if arguments.spoken else {}) | columns
    print("method", *(f"{name} ({len(cases)})" for name, cases in columns.items()), "ms of CPU", sep=" | ")
    for name, search in methods(knowledge).items():
        shares, times = [], []
        for cases in columns.values():
            hits = 0
            for question, files in cases:
                started = time.thread_time()
                hits += any(passage.source in files for passage in search(question))
                times.append(1000 * (time.thread_time() - started))
            shares.append(f"{hits / len(cases):.1%}")
        print(name, *shares, f"median {statistics.median(times):.1f}, most {max(times):.1f}", sep=" | ", flush=True)
    if arguments.unrelated:
        turns = arguments.unrelated.read_text("utf-8").splitlines()
        print(f"{sum(not knowledge.search(turn) for turn in turns)} of {len(turns)} unrelated turns found nothing")


if __name__ == "__main__":
    main()
