"""Forecast history.csv with AutoETS or Chronos-2, and write forecast.csv with zoo's columns.

Usage: python forecasts.py AutoETS|Chronos-2 HORIZON SEASON
"""

import sys

import numpy as np
import pandas as pd


def forecast_ets(tables: list[pd.DataFrame], horizon: int, season: int) -> list[np.ndarray]:
    """Return each series' lower bound, point forecast and upper bound: (horizon, 3). ETS takes no covariates."""
    from statsforecast.models import AutoETS

    histories = (table["target"].iloc[:-horizon].interpolate().dropna().to_numpy() for table in tables)
    forecasts = (AutoETS(season_length=season).forecast(history, horizon, level=[90]) for history in histories)
    return [np.column_stack([forecast[key] for key in ("lo-90", "mean", "hi-90")]) for forecast in forecasts]


def forecast_chronos(tables: list[pd.DataFrame], horizon: int, season: int) -> list[np.ndarray]:
    """Return the same as `forecast_ets`, given the covariates that zoo gets."""
    from chronos import Chronos2Pipeline

    inputs = []
    for table in tables:
        past, future = table.iloc[:-horizon], table.iloc[-horizon:]
        names = table.columns.difference(["series", "time", "target"])
        inputs.append(
            {
                "target": past["target"].to_numpy(np.float32),
                "past_covariates": {name: past[name].to_numpy(np.float32) for name in names},
                "future_covariates": {name: future[name].to_numpy(np.float32) for name in names},
            }
        )
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    quantiles, _ = pipeline.predict_quantiles(inputs, prediction_length=horizon, quantile_levels=[0.05, 0.5, 0.95])
    return [values[0].numpy() for values in quantiles]


if __name__ == "__main__":
    horizon, season = map(int, sys.argv[2:])
    tables = [table for _, table in pd.read_csv("history.csv").groupby("series", sort=False)]
    forecasts = {"AutoETS": forecast_ets, "Chronos-2": forecast_chronos}[sys.argv[1]](tables, horizon, season)
    output = pd.concat(table[["series", "time"]].iloc[-horizon:] for table in tables)
    output[["prediction_low", "prediction", "prediction_high"]] = np.concatenate(forecasts)
    output.to_csv("forecast.csv", index=False)
