"""Embeddings for tests: a bag of words that needs no model, and the real default model."""

import re
import zlib

import numpy as np
import pytest

import evalkit as ek
from evalkit.models.embeddings import embedder_for


def bag_of_words(texts):
    """Texts are close if they share words of four letters or more."""
    vectors = np.zeros((len(texts), 512))
    for row, text in enumerate(texts):
        for word in re.findall(r"[^\W\d]{4,}", text.lower()):
            vectors[row, zlib.crc32(word.encode()) % 512] = 1
    return vectors


def require_local_model():
    try:
        embedder_for(None, None)(["Hello"], [])
    except ek.EvalkitError as error:
        pytest.skip(str(error))
