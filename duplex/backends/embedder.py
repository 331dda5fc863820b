"""A sentence embedding model, for searching by meaning."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from duplex.errors import DuplexError, needs_engine
from duplex.system.hub import damaged_file, hub_file

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
MAX_TOKENS = 256  # the model's own limit

Vectors = NDArray[np.float32]


class Embedder:
    """Thread-safe. The model runs on the calling thread alone, without the GIL."""

    def __init__(self) -> None:
        try:
            import onnxruntime
            import tokenizers
        except ModuleNotFoundError as error:
            raise needs_engine(error) from None

        vocabulary, weights = _download("tokenizer.json"), _download(FILE)
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary))
        except Exception:  # it raises nothing more exact
            raise damaged_file(vocabulary, "is not a tokenizer") from None
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        except Exception:  # onnxruntime's errors share no other base
            raise damaged_file(weights, "is not an ONNX model") from None

    def embed(self, text: str) -> Vectors:
        """A vector of length 1."""
        text = text.encode(errors="ignore").decode()  # the tokenizer refuses half of a surrogate pair
        return unit(self.states(self.tokenizer.encode(text).ids).mean(0))

    def states(self, ids: list[int]) -> Vectors:
        """[tokens, channels]. One text at a time, since the 8-bit model's scales would depend on the whole batch."""
        row = np.array([ids], np.int64)
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
        return np.asarray(self._session.run(None, inputs)[0][0])


def unit(vector: Vectors) -> Vectors:
    return np.asarray(vector / np.linalg.norm(vector))


def _download(name: str) -> Path:
    if path := hub_file(REPOSITORY, name):
        return path
    raise DuplexError("unknown_model", f"{REPOSITORY} has no {name}.")
