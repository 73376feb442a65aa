"""Ranking by meaning, with an ONNX sentence model. It needs the ``embed`` extra."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from demo_app.store import vectors
from demo_app.store.database import Connection

_WINDOW_TOKENS = 510  # with the two that frame it, the model's whole window
_UNRELATED_BELOW = 0.2


class Meaning:
    """``model`` is a folder or a Hugging Face name, with tokenizer.json and onnx/model.onnx."""

    def __init__(self, model: str) -> None:
        weights = _file(model, "onnx/model.onnx")
        self._tokenizer = Tokenizer.from_file(str(_file(model, "tokenizer.json"))).compile()
        self._session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
        with weights.open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
        # This process's copy of the store's vectors. It has spare rows, to grow into.
        self._matrix = np.zeros((0, len(self._vector("probe"))), np.float32)
        self._ids: list[str] = []
        self._positions: list[int] = []
        self._lock = threading.Lock()

    def embed(self, texts: Sequence[str]) -> list[bytes]:
        return [self._vector(text).tobytes() for text in texts]

    def nearest(self, db: Connection, query: str) -> Iterator[tuple[str, float]]:
        """Fact ids by falling similarity. Some may have been forgotten since."""
        target = self._vector(query)
        with self._lock:
            for position, fact, vector in vectors.since(db, sum(self._positions[-1:])):
                if len(self._ids) == len(self._matrix):
                    self._matrix = np.resize(self._matrix, (2 * len(self._ids) + 1, len(target)))
                self._matrix[len(self._ids)] = np.frombuffer(vector, np.float32)
                self._ids.append(fact)
                self._positions.append(position)
            ids = self._ids
            scores = self._matrix[: len(self._ids)] @ target
        related = np.flatnonzero(scores > _UNRELATED_BELOW)
        for index in related[np.argsort(-scores[related], kind="stable")]:
            yield ids[index], float(scores[index])

    def drop_forgotten(self, db: Connection) -> None:
        """A fact may also have expired, or been forgotten through another worker."""
        with self._lock:
            gone = vectors.forgotten(db, self._positions)
            if gone:
                kept = [index for index, at in enumerate(self._positions) if at not in gone]
                old = self._matrix
                self._matrix = self._matrix[kept]
                old.fill(0)
                self._ids = [self._ids[index] for index in kept]
                self._positions = [self._positions[index] for index in kept]

    def _vector(self, text: str) -> Any:
        """The mean over all tokens. A long text takes several windows, so none of it is cut."""
        first, *tokens, last = self._tokenizer.encode(text, padding=None, truncation=None).ids
        total = 0
        for start in range(0, len(tokens) or 1, _WINDOW_TOKENS):
            ids = np.array([[first, *tokens[start : start + _WINDOW_TOKENS], last]], np.int64)
            known = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            inputs = {
                i.name: known.get(i.name, np.zeros_like(ids)) for i in self._session.get_inputs()
            }
            total += self._session.run(None, inputs)[0][0].sum(axis=0)
        return np.asarray(total / np.linalg.norm(total), np.float32)


def _file(model: str, name: str) -> Path:
    if not Path(model).is_dir():
        return Path(hf_hub_download(model, name))
    for candidate in (Path(model, name), Path(model, Path(name).name)):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"the folder has no {name}")
