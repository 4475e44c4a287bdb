"""Serving a forecasting model, whose requests are histories."""

from helpers import approx_row, fit_once, get_predictions, make_sales_rows, write_csv
from serving.client import run_server, send_request


def test_a_request_is_a_history_and_the_input_limit_counts_its_series():
    write_csv("sales.csv", rows := make_sales_rows(40, future_count=3))
    fit_once(
        "--data.train sales.csv --data.time day --data.series store --data.target units --data.horizon 3 "
        "--model.members 1 --trainer.max_steps 2 --trainer.logger false"
    )
    expected = get_predictions("sales.csv", "--interval 0.9")
    with run_server(inputs=2) as port:
        status, body = send_request(port, {"inputs": rows[:86], "interval": 0.9})
        assert (status, body["predictions"]) == (200, list(map(approx_row, expected[:6])))
        assert send_request(port, {"inputs": rows})[0] == 413
        status, body = send_request(port, {"inputs": rows[:5] + rows[:1]})
        assert status == 422 and "'Arles'" in body["error"] and "duplicate timestamps" in body["error"]
        assert send_request(port, path="/openapi.json")[0] == 200
