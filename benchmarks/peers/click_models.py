"""LightGBM and ridge regression on the click logs.

Each model takes a log's folder and a seed, fits on `train.parquet`, and returns a function that predicts
`test.parquet`. The test rows' features are built along with the training rows', without their labels.

The settings gave the lowest log loss on rows held out of `train.parquet`, among 4 to 255 leaves, with click
rates and without, and ridge penalties from 0.3 to 30. On news, a thousand ads overfit the default splits of
categories, and cautious ones gained more than any other setting. The learning rate is the slower and more
accurate of 0.05 and 0.1.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import torch
import transformers
from scipy.special import expit, logit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from benchmarks.peers.boosting import Predict, boost
from benchmarks.peers.click_rates import FOLDS, rate_and_count
from sightrank.spec import CodebookSpec

_CAUTIOUS_CATEGORIES = {"min_data_per_group": 1_000, "cat_smooth": 200, "cat_l2": 200, "max_cat_threshold": 8}
_NEWS = {"num_leaves": 127, "learning_rate": 0.05} | _CAUTIOUS_CATEGORIES
_CRITEO = {"num_leaves": 7, "learning_rate": 0.05}
_HEADLINES = {"num_leaves": 7, "learning_rate": 0.05, "feature_fraction": 0.3, "max_bin": 63}
_RIDGE_PENALTY = 2


def news_lightgbm(folder: Path, seed: int) -> Predict:
    """Its inputs are the fields, the history, and click rates of each field alone and crossed with the ad."""
    names = ["ad_id", "hour", "environment", "device", "os", "country", "region", "referrer"]
    rows, training = _read(folder, [*names, "clicked_ads"])
    history = rows["clicked_ads"].combine_chunks()
    length = history.value_lengths().fill_null(0).to_numpy()
    ads, owner = history.flatten().to_numpy(), np.repeat(np.arange(len(rows)), length)
    last_two = [np.where(length >= back, ads[length.cumsum() - back], -1) for back in (1, 2)]
    holds_ad = np.bincount(owner, ads == rows["ad_id"].to_numpy()[owner], len(rows)) > 0
    ad, *others = fields = [_codes(values) for values in (*rows.select(names).columns, *last_two)]
    keys = fields + [_codes(field * (ad.max() + 1) + ad) for field in others]
    click = training["click"].to_numpy()
    padded = np.pad(click, (0, len(rows) - len(click)))

    def inputs(fold: np.ndarray) -> np.ndarray:
        fold = np.pad(fold, (0, len(rows) - len(fold)), constant_values=FOLDS)
        return np.column_stack([*fields, length, holds_ad, *(rate_and_count(k, padded, fold) for k in keys)])

    return boost(inputs, len(fields), click, None, np.arange(len(click)), _NEWS | {"seed": seed})


def criteo_lightgbm(folder: Path, seed: int) -> Predict:
    """Its inputs are the five fields. Click rates made it worse on validation rows."""
    rows, training = _read(folder, ["cat1", "cat4", "cat6", "cat8", "cat9"])
    inputs, click = np.column_stack([*map(_codes, rows.columns)]), training["click"].to_numpy()
    return boost(lambda _: inputs, 5, click, None, np.arange(len(click)), _CRITEO | {"seed": seed})


def headlines_lightgbm(folder: Path, seed: int) -> Predict:
    """Its inputs are the ridge regression's. It holds out whole stories, whose headlines are much alike."""
    week, text, training = read_headlines(folder)
    inputs = scipy.sparse.hstack([week[:, None], text], format="csr")
    clicks, shown = training["clicks"].to_numpy(), training["impressions"].to_numpy()
    settings = _HEADLINES | {"objective": "cross_entropy", "seed": seed}
    return boost(lambda _: inputs, 1, clicks / shown, shown, _codes(training["story"]), settings)


def headlines_ridge(folder: Path, seed: int) -> Predict:
    """Regresses log odds on the week, words and sentence vectors. Nothing in it is random."""
    week, text, training = read_headlines(folder)
    inputs = scipy.sparse.hstack([np.eye(week.max() + 1)[week], text], format="csr")
    clicks, shown = training["clicks"].to_numpy(), training["impressions"].to_numpy()
    past, future = inputs[: len(training)], inputs[len(training) :]
    model = Ridge(_RIDGE_PENALTY).fit(past, logit((clicks + 0.5) / (shown + 1)), shown / shown.mean())
    # The mean of log odds stands for a rate below the mean rate.
    scale = clicks.sum() / (shown @ expit(model.predict(past)))
    return lambda: scale * expit(model.predict(future))


def _read(folder: Path, columns: list[str]) -> tuple[pa.Table, pa.Table]:
    """Returns these columns of the training rows and then the test rows, and the whole training table."""
    training = pq.read_table(folder / "train.parquet", use_threads=False)
    test = pq.read_table(folder / "test.parquet", columns=columns, use_threads=False)
    return pa.concat_tables([training.select(columns), test]), training


def _codes(values) -> np.ndarray:
    return np.unique(np.asarray(values), return_inverse=True)[1]


@cache
def read_headlines(folder: Path) -> tuple[np.ndarray, scipy.sparse.coo_matrix, pa.Table]:
    """Returns each row's week, its words, word pairs and sentence vector, and the training table.

    The vectors are from Sightrank's own default encoder, centred and scaled to a total variance of 1.
    """
    rows, training = _read(folder, ["week", "headline"])
    texts = rows["headline"].to_pylist()
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2).fit(texts[: len(training)]).transform(texts)
    return _codes(rows["week"]), scipy.sparse.hstack([words, _sentence_vectors(texts)]), training


def _sentence_vectors(texts: list[str]) -> np.ndarray:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CodebookSpec().text_model)
    network = transformers.AutoModel.from_pretrained(CodebookSpec().text_model)
    distinct, vectors = sorted(set(texts), key=lambda text: (len(tokenizer.tokenize(text)), text)), []
    for start in range(0, len(distinct), 64):
        tokens = tokenizer(distinct[start : start + 64], padding=True, return_tensors="pt")
        with torch.inference_mode():
            sums = (network(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        vectors.extend(torch.nn.functional.normalize(sums).numpy())
    by_text = dict(zip(distinct, vectors, strict=True))
    centred = np.stack([by_text[text] for text in texts]) - np.mean(vectors, 0)
    return centred / np.sqrt(centred.var(0).sum())
