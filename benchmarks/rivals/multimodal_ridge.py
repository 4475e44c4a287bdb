"""Fit a ridge regression on a table's columns, TF-IDF and frozen MiniLM embeddings, and print the test RMSE.

Usage: multimodal_ridge.py TEXT_COLUMN,... DATA_DIRECTORY SEED
"""

import sys

import pandas as pd
from scoring import report_test_score
from sentence_transformers import SentenceTransformer
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler


def read_table(path: str, text_columns: list[str]) -> tuple[pd.DataFrame, pd.Series]:
    """Return the inputs, with `text_columns` concatenated into the column "text", and the targets."""
    table = pd.read_csv(path)
    joined_text = table[text_columns].fillna("").agg(". ".join, axis=1)
    return table.drop(columns=[*text_columns, "target"]).assign(text=joined_text), table.target


if __name__ == "__main__":
    text_columns, data_directory, _ = sys.argv[1:]
    train_inputs, train_targets = read_table(f"{data_directory}/train.csv", text_columns.split(","))
    test_inputs, test_targets = read_table(f"{data_directory}/test.csv", text_columns.split(","))
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    numeric_columns = list(train_inputs.select_dtypes("number"))
    preprocessor = make_column_transformer(
        (StandardScaler(), numeric_columns),
        (OneHotEncoder(handle_unknown="ignore"), list(train_inputs.columns.drop([*numeric_columns, "text"]))),
        (TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2), "text"),
        (FunctionTransformer(lambda column: encoder.encode(column.tolist())), "text"),
    )
    model = make_pipeline(preprocessor, RidgeCV([0.1, 0.3, 1, 3, 10])).fit(train_inputs, train_targets)
    report_test_score(lambda: root_mean_squared_error(test_targets, model.predict(test_inputs)))
