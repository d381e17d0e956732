"""Simulated backbone features, in which a text tells half of what its picture shows."""

import numpy as np

from sightrank_training.codebook.pairs import FrozenPairs


def features(count):
    """Pictures, texts, and the part of each picture that its text leaves unsaid."""
    random = np.random.default_rng(0)
    said, unsaid = random.normal(size=(2, count, 4))
    pictures = np.hstack([said, unsaid]) @ random.normal(size=(8, 24)) + 0.1 * random.normal(size=(count, 24))
    texts = said @ random.normal(size=(4, 12))
    return pictures.astype(np.float32), list(texts.astype(np.float32)), unsaid


def partly_described(count):
    pictures, texts, _ = features(count)
    return FrozenPairs(pictures, [text if row % 3 else None for row, text in enumerate(texts)])
