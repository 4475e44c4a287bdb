"""Typed data keeps its type and meaning, from a frame or a file to a prediction."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import approx_row, make_review_rows, read_csv, run_exported_script
from serving.client import run_server, send_request

import zoo
from zoo.inference.writers import write_predictions
from zoo.preprocessing import ClassTarget, Columns, PredictionOptions, Serializable, to_rows
from zoo.preprocessing.features.column_types import select_columns
from zoo.preprocessing.targets.task_inference import infer_target
from zoo.readers import ReadOptions, read_table

ROW_COUNT = 60
SETTINGS = {"trainer.max_epochs": 1, "model.hidden": [8], "trainer.logger": False}
NEW_YORK = "America/New_York"


def fit_tabular(train, target="y", **options):
    return zoo.fit("tabular", train=train, target=target, settings=SETTINGS, quiet=True, **options)


def make_frame(seed):
    """Return a column of each dtype that both pandas and Polars have, with missing values."""
    rng = np.random.default_rng(seed)

    def draw_integers(high):
        return rng.integers(high, size=ROW_COUNT)

    times = pd.Series(pd.Timestamp("2023-01-01") + pd.to_timedelta(draw_integers(10**13) * 3, "us"))
    columns = {
        **{dtype: pd.array(draw_integers(100), dtype) for dtype in ("Int8", "Int64", "UInt16", "UInt64")},
        # Quarters, which `to_dict` widens to float64 without changing their digits.
        **{dtype: (draw_integers(32) / 4).astype(dtype) for dtype in ("float16", "float32")},
        "float64": rng.normal(size=ROW_COUNT),
        "boolean": pd.array(draw_integers(2), "boolean"),
        "string": rng.choice(["a b", "ü", "c,d"], ROW_COUNT),
        "code": rng.choice(["007", "042", "100"], ROW_COUNT),
        "category": pd.Categorical(rng.choice(["p", "q", "r"], ROW_COUNT)),
        "decimal": [Decimal(int(value)).scaleb(-2) for value in draw_integers(10**5)],
        "date": times.dt.date,
        "time": times.dt.time,
        "naive": times,
        "aware": times.dt.tz_localize("UTC").dt.tz_convert(NEW_YORK),
        "duration": pd.to_timedelta(draw_integers(10**6) - 10**5, "s"),
        "days": pd.to_timedelta(draw_integers(400), "D"),
    }
    frame = pd.DataFrame(columns)
    return frame.mask(rng.random(frame.shape) < 0.05)


def fit_columns(source, version=4):
    table = read_table(source, [], ReadOptions(version=version))
    columns = Columns.infer(table, select_columns(table, {}, [], []))
    return columns.fit(table, np.arange(len(table)))


def encode_source(columns, source):
    arrays = columns.encode(read_table(source, [], ReadOptions())).arrays
    return np.hstack(list(arrays.values()))


@pytest.mark.parametrize("seed", [0, 1])
def test_each_format_gives_equal_predictions(seed):
    frame = make_frame(seed)
    frame["y"] = (np.arange(ROW_COUNT) % 2 == 0) if seed else np.arange(ROW_COUNT) % 3 - 1
    frame.to_parquet("data.parquet")
    frame.to_csv("data.csv", index=False)
    sources = [frame, pl.from_pandas(frame), Path("data.parquet"), Path("data.csv")]
    models = [zoo.load(fit_tabular(source)) for source in sources]
    expected = models[0].predict(frame, top_k=2)
    assert set(models[0].data_spec.inputs.kinds) == set(frame) - {"y"}
    assert {type(row[key]) for row in expected for key in ("prediction", "top_2")} == {bool if seed else int}
    pl.from_pandas(frame.astype({"duration": str, "days": str})).write_csv("polars.csv")
    sources += [pl.from_pandas(frame).lazy(), pa.table(frame), frame.to_dict("records")]
    sources += [frame.to_dict("list"), "polars.csv"]
    for model in models:
        for source in sources:
            assert model.predict(source, top_k=2) == expected
    assert models[0].predict(frame.iloc[3], top_k=2) == [approx_row(expected[3])]


ROW_INDICES = np.arange(ROW_COUNT)
PANDAS_COLUMNS = {
    **{
        f"period[{frequency}]": pd.period_range("2020", periods=12, freq=frequency)[ROW_INDICES % 12]
        for frequency in ("M", "D", "Q", "Y", "W", "h")
    },
    **{dtype: (ROW_INDICES / 7).astype(dtype) for dtype in ("float16", "float32")},
    "interval": pd.interval_range(0, 4)[ROW_INDICES % 4],
    "cut": pd.cut(ROW_INDICES, 3),
    "sparse": pd.arrays.SparseArray(ROW_INDICES % 4 * 0.5),
    "nanoseconds": pd.to_timedelta(ROW_INDICES * 1_234_567_891_234, "ns"),
    "uuid": [uuid.UUID(int=int(index % 3)) for index in ROW_INDICES],
    "large_integer": [10**25 + int(index % 3) * 10**24 for index in ROW_INDICES],
}


@pytest.mark.parametrize("name", PANDAS_COLUMNS)
def test_a_column_is_encoded_as_its_csv_is(name):
    frame = pd.DataFrame({"x": PANDAS_COLUMNS[name], "other": ROW_INDICES % 7})
    frame.to_csv("data.csv", index=False)
    columns = fit_columns(frame)
    assert "x" in columns.kinds and columns.kinds == fit_columns(Path("data.csv")).kinds
    np.testing.assert_array_equal(encode_source(columns, Path("data.csv")), encode_source(columns, frame))
    if name.startswith(("period", "interval")):
        frame.to_parquet("data.parquet")
        np.testing.assert_array_equal(encode_source(columns, Path("data.parquet")), encode_source(columns, frame))


def test_arrow_and_polars_types_are_read_as_their_values():
    columns = {
        "view": pa.array(["a", None], pa.string_view()),
        "enum": pl.Series(["a", None], dtype=pl.Enum(["b", "a"])),
        "int128": pl.Series([2**100, None], dtype=pl.Int128),
        "decimals": pa.array([Decimal("1.5"), None]).dictionary_encode(),
        "array": pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
        "null": pa.nulls(2),
    }
    table = read_table(columns, [], ReadOptions())
    expected = ["a", "a", str(2**100), "1.5", '["1", "2"]', ""]
    assert [table.get_strings(name) for name in columns] == [[text, ""] for text in expected]


@pytest.mark.parametrize("is_csv", [False, True], ids=["frame", "csv"])
@pytest.mark.parametrize("zone", [NEW_YORK, "Asia/Kolkata", "America/Santiago"])
@pytest.mark.filterwarnings("ignore:The default formatting")
def test_equal_instants_are_encoded_equally_in_any_time_zone(zone, is_csv):
    times = pd.date_range("2023-01-01", periods=ROW_COUNT, freq="149h", tz="UTC").tz_convert(zone)
    frame = pd.DataFrame({"at": times})
    frame.to_csv("train.csv", index=False)
    columns = fit_columns(Path("train.csv") if is_csv else frame)
    expected = encode_source(columns, pd.DataFrame({"at": times.tz_localize(None)}))
    np.testing.assert_allclose(expected[:, 4] + columns.medians[4], times.hour + times.minute / 60, atol=1e-4)
    frame.to_json("iso.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_json("epoch.json", date_format="epoch")
    zones = [UTC, ZoneInfo("Asia/Tokyo")] * (ROW_COUNT // 2)
    sources = [
        frame,
        pd.DataFrame({"at": times.tz_convert("UTC")}),
        {"at": list(map(datetime.astimezone, times.to_pydatetime(), zones))},
        {"at": list(times.tz_convert("UTC").strftime("%d %b %Y %H:%M:%S GMT"))},
        *map(Path, ["train.csv", "iso.jsonl", "epoch.json"]),
    ]
    for source in sources:
        np.testing.assert_array_equal(encode_source(columns, source), expected)


def test_earlier_reader_versions_keep_their_values():
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M")})
    assert read_table(frame, [], ReadOptions(version=3)).get_strings("month") == ["600", "601"]
    times = pd.date_range("2023-01-01", periods=30, freq="7h", tz=NEW_YORK)
    assert "time_zone" not in fit_columns({"at": times}, version=3).formats["at"]
    classes = Serializable.from_dict({"Classes": {"names": ["0", "1"], "counts": [1, 1]}})
    assert classes.get_typed_predictions(np.eye(2), PredictionOptions())["prediction"] == ["0", "1"]


def predict_perfectly(source):
    """Return the typed predictions of a model that is always right, after serializing its target."""
    table = read_table(source, [], ReadOptions())
    target = infer_target(table, ["y"], None, None)
    values, _ = target.read_values(table, ["y"])
    target = Serializable.from_dict(json.loads(json.dumps(target.fit_values(values, "data").to_dict())))
    codes = target.encode_values(values, "data")
    output = np.eye(target.output_size)[codes] if isinstance(target, ClassTarget) else codes.astype(float)
    return target.get_typed_predictions(output, PredictionOptions(top_k=1))


TARGETS = [
    pa.array([True, False]),
    pa.array([-3, 10], pa.int8()),
    pa.array([2**64 - 1, 0], pa.uint64()),
    *(pa.array([0.1, 1.0], dtype) for dtype in (pa.float16(), pa.float32(), pa.float64())),
    pa.array(["1", "2"]),
    pa.array(["true", "false"]),
    pa.array([b"a", b"b"]),
    pa.array([Decimal("1.50"), Decimal("2.00")]),
    pa.array([date(2024, 1, 31), date(1999, 2, 1)]),
    pa.array([time(1, 2, 3), time(23, 0)]),
    pa.array([timedelta(days=-1, seconds=5), timedelta(seconds=0.25)]),
    pa.array([0, 86_400_000], pa.timestamp("ms")),
    pa.array([0, 15_000_000], pa.timestamp("ms", NEW_YORK)),
    pa.array([[1, 20], [], [20]], pa.list_(pa.int16())),
    pa.array([["a;b", "c"], ["c"]]),
    pa.array([[True, False], [True, True]]),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.type))
def test_predictions_have_the_dtype_of_the_target(target):
    table = pa.table({"y": pa.concat_arrays([target] * 5)})
    columns = predict_perfectly(table)
    assert [row["prediction"] for row in to_rows(columns)] == table["y"].to_pylist()
    for suffix in (".parquet", ".jsonl", ".csv", ".txt"):
        write_predictions(Path(f"out{suffix}"), suffix, [columns])
    assert pq.read_table("out.parquet")["prediction"].equals(table["y"])
    if not pa.types.is_list(target.type):
        assert pq.read_table("out.parquet")["top_1"].equals(table["y"])


@pytest.mark.parametrize("name", ["period[M]", "period[Q]", "interval", "cut"])
def test_predictions_equal_pandas_scalars(name):
    frame = pd.DataFrame({"y": PANDAS_COLUMNS[name]})
    assert [row["prediction"] for row in to_rows(predict_perfectly(frame))] == list(frame.y)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", "-2"], [1, -2]),
        (["TRUE", "false"], [True, False]),
        (["0.5", "2"], [0.5, 2.0]),
        (["007", "8"], ["007", "8"]),
        (["1.10", "1.1"], ["1.10", "1.1"]),
        (["yes", "no"], ["yes", "no"]),
        (['"[1, 2]"', "[2]"], [[1, 2], [2]]),
    ],
)
def test_a_csv_target_has_the_dtype_of_its_text(texts, expected):
    Path("data.csv").write_text("x,y\n" + "".join(f"a,{text}\n" for text in texts * 5))
    table = read_table(Path("data.csv"), ["y"], ReadOptions())
    task = "multilabel" if isinstance(expected[0], list) else "classes"
    target = infer_target(table, ["y"], task, None)
    values = target.read_values(table, ["y"])[0][:2]
    output = np.array(
        [[name in value if task == "multilabel" else name == value for name in target.names] for value in values], float
    )
    rows = to_rows(target.get_typed_predictions(output, PredictionOptions()))
    assert repr([row["prediction"] for row in rows]) == repr(expected)


def test_unordered_categorical_codes_are_classes():
    codes = pd.Categorical(np.arange(140) % 14 * 3)
    pd.DataFrame({"y": codes}).to_parquet("data.parquet")
    for source in (pd.DataFrame({"y": codes}), Path("data.parquet")):
        columns = predict_perfectly(source)
        assert [row["prediction"] for row in to_rows(columns)] == list(codes)
        assert "confidence" in columns


def test_unordered_categorical_codes_are_a_category_input():
    frame = pd.DataFrame({"x": pd.Categorical(ROW_INDICES % 14)})
    assert fit_columns(frame).kinds == {"x": "category"}


def test_parquet_keeps_int96_dates_and_decimal_ids():
    times = [datetime(9999, 12, 31), datetime(1500, 1, 1)]
    ids = [Decimal(10**37), Decimal(10**37 + 1)]
    table = pa.table({"at": times, "id": pa.array(ids, pa.decimal128(38, 0))})
    pq.write_table(table, "data.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    table = read_table(Path("data.parquet"), [], ReadOptions())
    assert table["at"].to_pylist() == times
    assert table.get_strings("id") == list(map(str, ids))


@pytest.mark.slow
def test_carried_columns_and_predictions_keep_their_dtypes_in_each_output():
    frame = make_frame(2).assign(y=ROW_INDICES % 2 == 0, id=ROW_INDICES + 2**60, padded=" a ")
    frame["month"] = PANDAS_COLUMNS["period[M]"]
    frame.to_parquet("data.parquet")
    run = fit_tabular(frame, include=["float64", "aware"])
    carry = [name for name in frame if name != "y"]
    run.predict("data.parquet", carry=carry, output="out.parquet")
    written = pd.read_parquet("out.parquet")
    assert pq.read_table("out.parquet", columns=carry).equals(pq.read_table("data.parquet", columns=carry))
    assert written.prediction.dtype == bool

    run.predict(frame, carry=carry, output="out.jsonl")
    rows = list(map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()))
    assert [(row["id"], row["prediction"]) for row in rows] == list(zip(frame.id, written.prediction, strict=True))
    assert "NaN" not in Path("out.jsonl").read_text("utf-8")
    assert [row["id"] for row in run.predict("out.jsonl", carry="id")] == list(frame.id)
    run.predict(frame, carry=carry, output="out.csv")
    assert [row["id"] for row in read_csv("out.csv")] == list(map(str, frame.id))

    with run_server(run.ckpt_path) as port:
        inputs = [{"float64": 0.5, "aware": "2023-06-01T12:00:00Z"}]
        (served,) = send_request(port, {"inputs": inputs})[1]["predictions"]
    assert type(served["prediction"]) is bool
    assert [served] == list(map(approx_row, run.predict(inputs)))

    exported = run_exported_script(run.export("pt2"), "data.parquet", "--carry", "id,month,date")
    keys = ("id", "month", "date", "prediction")
    assert repr([[row[k] for k in keys] for row in exported]) == repr([[row[k] for k in keys] for row in rows])


def test_multiindex_keys_lazy_frames_and_numpy_scalars_are_accepted_as_arguments():
    rng = np.random.default_rng(0)
    columns = {("x", 1): rng.normal(size=ROW_COUNT), ("x", 2): ROW_INDICES % 5, ("y", 0): ROW_INDICES % 2}
    frame = pd.DataFrame(columns)
    run = fit_tabular(frame, ("y", 0), exclude=[("x", 2)])
    assert len(zoo.load(run).data_spec.inputs.kinds) == 1
    expected = run.predict(frame, top_k=1, threshold=0.1, carry=[("x", 2)])
    options = {"top_k": np.int64(1), "threshold": np.float32(0.1), "carry": ("x", 2)}
    assert run.predict(frame, batch_size=np.int64(ROW_COUNT), **options) == expected
    assert zoo.load(run).predict(frame, batch_size=np.int64(ROW_COUNT), **options) == expected
    assert run.test(threshold=np.float32(0.1))["threshold"] == 0.1

    lazy = pl.LazyFrame({"x": rng.normal(size=ROW_COUNT), "y": ROW_INDICES % 2})
    run = fit_tabular(lazy, np.str_("y"))
    assert run.test(lazy)["samples"] == len(run.predict(lazy)) == ROW_COUNT


def test_text_model_reads_a_str_as_text_even_if_it_names_a_file():
    frame = pd.DataFrame(make_review_rows(30))
    settings = {"trainer.max_steps": 1, "trainer.logger": False}
    run = zoo.fit("bilstm", train=frame, text="text", target="label", settings=settings, quiet=True)
    model = zoo.load(run)
    expected = model.predict(["notes.txt"])
    Path("notes.txt").write_text("one film\nanother book\n")
    assert run.predict("notes.txt") == zoo.predict(run, "notes.txt") == expected
    assert model.predict("notes.txt") == expected
    assert len(run.predict(Path("notes.txt"))) == len(model.predict(Path("notes.txt"))) == 2
    assert model.predict(frame.iloc[0]) == model.predict(frame.text[:1])


def test_stored_type_names_are_fixed():
    type_names = {name for name, kind in Serializable.REGISTRY.items() if kind.__module__.startswith("zoo.")}
    assert type_names >= {"Classes", "Columns", "Images", "Joined", "Labels", "Mixed", "Number"}
    assert type_names >= {"OutputText", "PretrainedText", "Text"}

    class Renamed(ClassTarget):
        type_name = "StoredName"

    assert type(Serializable.from_dict(Renamed([], []).to_dict())) is Serializable.REGISTRY.pop("StoredName")
    assert Serializable.REGISTRY["Classes"] is ClassTarget
