"""Cross-validated AUC for users' demographic attributes, predicted from embeddings of their texts.

Every method is fitted without labels on all users' texts, and evaluated on the same folds.
"""

import re
import tempfile
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.preprocessing import StandardScaler

import autorisk
from benchmarks.arguments import create_parser
from benchmarks.cache import load_or_compute
from benchmarks.download import download_dataset
from benchmarks.tables import format_columns

FOLD_COUNT = 5
MESSAGES_PER_USER = 20
TITLES_PER_USER = 100
MAX_ROWS_PER_TREE = 1000
METHODS = ("tfidf", "bert_tfidf", "autorisk_average", "autorisk_conv")
_WORD_PATTERN = re.compile(r"[a-z]+|\d+|\S")  # Each Chinese character is a word, as in BERT.


class Corpus(NamedTuple):
    """Users' texts and attributes."""

    events: pd.DataFrame  # Has `user` and `text`, in chronological order.
    labels: pd.DataFrame  # Indexed by user, with a column for each attribute.
    language_model: str
    repeat_count: int  # Of the cross-validation.


def load_chinese_sms(data_directory: Path) -> Corpus:
    """Load the first messages of the NUS corpus's Chinese senders."""
    senders = pd.read_csv(data_directory / "nus_sms/senders.csv", index_col="sender")
    senders = senders[(senders.language == "zh") & senders.gender.isin(["male", "female"])]
    messages = pd.read_parquet(data_directory / "nus_sms/messages.parquet").rename(columns={"sender": "user"})
    events = messages[messages.user.isin(senders.index)].groupby("user").head(MESSAGES_PER_USER)
    return Corpus(events[["user", "text"]], senders[["gender"]], "google-bert/bert-base-chinese", 3)


def load_movielens(data_directory: Path) -> Corpus:
    """Load the titles of the films that each MovieLens user rated last."""
    directory = download_dataset("movielens", data_directory)
    users, ratings, films = (
        pd.read_csv(directory / f"ml-1m.{suffix}", sep="\t").rename(columns=lambda name: name.partition(":")[0])
        for suffix in ("user", "inter", "item")
    )
    ratings = ratings.sort_values("timestamp", kind="stable").groupby("user_id").tail(TITLES_PER_USER)
    titles = ratings.item_id.map(films.drop_duplicates("item_id").set_index("item_id").movie_title)
    labels = users.set_index("user_id")[["gender", "age", "occupation"]].astype(str)
    events = pd.DataFrame({"user": ratings.user_id, "text": titles}).dropna()
    return Corpus(events, labels, "google-bert/bert-base-uncased", 1)


def compute_tfidf(corpus: Corpus) -> np.ndarray:
    """Return each user's TF-IDF vector of unigrams and bigrams."""

    def extract_terms(texts: list[str]) -> list[str]:
        terms = []
        for text in texts:
            words = _WORD_PATTERN.findall(text.lower())
            terms += [*words, *map(" ".join, pairwise(words))]
        return terms

    texts_by_user = corpus.events.groupby("user").text.agg(list)[corpus.labels.index]
    vectorizer = TfidfVectorizer(analyzer=extract_terms, min_df=3, sublinear_tf=True, dtype=np.float32)
    return vectorizer.fit_transform(texts_by_user).toarray()


def compute_autorisk_embeddings(corpus: Corpus, method: str, step_count: int) -> np.ndarray:
    """Train the model that `method` names, and return each user's embedding."""
    field_settings, model_settings = {
        "bert_tfidf": ({"pretrained": corpus.language_model, "precision": "bf16"}, {"encoder": "none"}),
        "autorisk_average": ({"pool": "average"}, {}),
        "autorisk_conv": ({"pool": "conv"}, {}),
    }[method]
    source = {"path": corpus.events, "user": "user", "fields": {"text": {"kind": "text", **field_settings}}}
    config = {
        "sources": {"texts": source},
        "model": model_settings,
        "train": {"max_steps": step_count, "batch_events": 4096},
    }
    with tempfile.TemporaryDirectory() as directory:
        table = autorisk.train(config, Path(directory, "run")).embed().to_pandas()
    return np.stack(table.set_index("user").vector[corpus.labels.index])


def measure_method(corpus: Corpus, method: str, step_count: int) -> dict[str, np.ndarray]:
    """Return, by attribute, the macro-averaged AUC of a ridge regression and of a random forest."""
    is_tfidf = method == "tfidf"
    features = compute_tfidf(corpus) if is_tfidf else compute_autorisk_embeddings(corpus, method, step_count)
    targets = pd.concat({name: pd.get_dummies(values, dtype=float) for name, values in corpus.labels.items()}, axis=1)
    splitter = RepeatedStratifiedKFold(n_splits=FOLD_COUNT, n_repeats=corpus.repeat_count, random_state=0)
    fold_aucs = defaultdict(list)
    for train, test in splitter.split(features, corpus.labels.gender):
        scaled = features if is_tfidf else StandardScaler().fit(features[train]).transform(features)
        ridge = RidgeCV(np.logspace(-2, 6, 17), alpha_per_target=True).fit(scaled[train], targets.iloc[train])
        ridge_scores = pd.DataFrame(ridge.predict(scaled[test]), columns=targets.columns)
        for name in corpus.labels:
            one_hot = targets[name].to_numpy()
            rows_per_tree = min(MAX_ROWS_PER_TREE, len(train))
            forest = RandomForestClassifier(100, min_samples_leaf=5, max_samples=rows_per_tree, random_state=0)
            forest_scores = forest.fit(features[train], one_hot[train].argmax(1)).predict_proba(features[test])
            aucs = [roc_auc_score(one_hot[test], scores) for scores in (ridge_scores[name], forest_scores)]
            fold_aucs[name].append(aucs)
    return {name: np.mean(aucs, axis=0) for name, aucs in fold_aucs.items()}


def main() -> None:
    """Print the table."""
    loaders = {"chinese_sms": load_chinese_sms, "movielens": load_movielens}
    parser = create_parser(__doc__, loaders)
    parser.add_argument("--work", type=Path, default=Path("runs/text_profile"), help="the cache of finished results")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=int, default=100, help="the number of pretraining steps")
    arguments = parser.parse_args()
    columns = defaultdict(dict)
    for name in arguments.datasets:
        corpus = loaders[name](arguments.data)
        for method in arguments.methods:
            measure = partial(measure_method, corpus, method, arguments.steps)
            aucs = load_or_compute(arguments.work, [name, method, arguments.steps], measure)
            for attribute, (ridge_auc, forest_auc) in aucs.items():
                columns[f"{name}: {attribute}"][f"`{method}`"] = f"{ridge_auc:.3f} / {forest_auc:.3f}"
    print(format_columns("AUC of ridge / random forest", columns))


if __name__ == "__main__":
    main()
