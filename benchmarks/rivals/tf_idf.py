"""Fit a linear SVM on the TF-IDF of word unigrams and bigrams, and print the test accuracy.

Usage: tf_idf.py TRAIN_FILE_STEM DATA_DIRECTORY SEED
"""

import sys

import pandas as pd
from scoring import report_test_score
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

if __name__ == "__main__":
    train_stem, data_directory, seed = sys.argv[1:]
    train, test = (pd.read_csv(f"{data_directory}/{stem}.csv") for stem in (train_stem, "test"))
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC(random_state=int(seed)))
    model.fit(train.text, train.label)
    report_test_score(lambda: model.score(test.text, test.label))
