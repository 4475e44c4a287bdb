"""Fit a logistic regression on sentence-transformers' frozen MiniLM embeddings, and print the test accuracy.

Usage: frozen_minilm.py TRAIN_FILE_STEM DATA_DIRECTORY SEED
"""

import sys

import pandas as pd
from scoring import report_test_score
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegressionCV

if __name__ == "__main__":
    train_stem, data_directory, _ = sys.argv[1:]
    train, test = (pd.read_csv(f"{data_directory}/{stem}.csv") for stem in (train_stem, "test"))
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    model = LogisticRegressionCV(Cs=[1, 10, 100], cv=3, max_iter=1000)
    model.fit(encoder.encode(train.text.tolist()), train.label)
    report_test_score(lambda: model.score(encoder.encode(test.text.tolist()), test.label))
