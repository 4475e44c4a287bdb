"""The demo page, in a browser."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    find_latest_file,
    get_predictions,
    make_churn_rows,
    make_listing_rows,
    run_cli,
    write_csv,
    write_images,
)
from PIL import Image
from playwright.sync_api import expect
from serving.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, find_overflow, open_browser
from serving.client import read_base64, run_server

from zoo import load
from zoo.utils.formatting import format_number

TOKEN = "sésame-ключ"
DROP_FILE_SCRIPT = """async (content) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], "a.png"));
  document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def car_port(car_checkpoint):
    with run_server(car_checkpoint) as port:
        yield port


@pytest.fixture(scope="module")
def review_port(review_checkpoint):
    with run_server(review_checkpoint, TOKEN) as port:
        yield port


@pytest.fixture(scope="module")
def photo_port(photo_checkpoint):
    with run_server(photo_checkpoint) as port:
        yield port


@contextmanager
def open_page(browser, port, viewport=PHONE_VIEWPORT):
    """Yield the server's page, and check its errors, requests and layout afterwards."""
    with browser.new_page(viewport=viewport) as page:
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(base_url := f"http://127.0.0.1:{port}/")
        yield page
        assert find_overflow(page) == []
    assert not errors and all(url.startswith((base_url, "data:")) for url in urls)


def submit_form(page):
    page.get_by_role("button", name="Predict").click()


def submit_token(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Log in").click()


def test_table_form_predicts_and_does_not_render_labels_as_html(browser):
    html_text = "<img src=x onerror=document.write('ran')>"
    rows = [row | {"status": html_text + row["status"], html_text: row.pop("plan")} for row in make_churn_rows(90)]
    write_csv("t.csv", [{name: value for name, value in row.items() if name != "plan"} for row in rows])
    run_cli("fit --config tabular --data.train t.csv --data.target status --trainer.max_epochs 3")
    row = {"months": 2.5, "calls": 5, html_text: "weekly"}
    (expected,) = load(find_latest_file()).predict([row], explain=True)
    with run_server() as port, open_page(browser, port) as page:
        for name, value in row.items():
            page.get_by_label(name).fill(str(value))
        submit_form(page)
        expect(page.locator("#prediction")).to_have_text(expected["prediction"])
        expect(page.locator("#effects li")).to_have_text(expected["explanation"].split("; "))
        page.get_by_label("months").fill("many")
        submit_form(page)
        expect(page.get_by_role("alert")).to_contain_text("months: 'many'")
        expect(page.get_by_label("months")).to_have_attribute("aria-invalid", "true")
        assert page.locator("img").count() == 1


def test_text_form_requires_the_correct_token(browser, review_port):
    with open_page(browser, review_port) as page:
        submit_token(page, "密码")
        expect(page.get_by_role("alert")).to_contain_text("token")
        submit_token(page, TOKEN)
        page.locator("textarea").fill("the film was goodgood")
        submit_form(page)
        expect(page.locator("#prediction")).to_have_text("good")
        expect(page.locator("#effects li").first).to_contain_text("goodgood")


def test_a_double_click_on_the_token_button_builds_one_form(browser, review_checkpoint):
    with run_server(review_checkpoint, "sesame") as port, open_page(browser, port) as page:
        page.get_by_label("Token").fill("sesame")
        page.get_by_role("button", name="Log in").evaluate("b => { b.click(); b.click(); }")
        page.locator("textarea").last.fill("the film was goodgood")
        submit_form(page)
        expect(page.locator("#prediction")).to_be_visible()
        assert page.locator("textarea").count() == 1


def test_dropped_image_is_predicted(browser, photo_port, photo_checkpoint):
    (expected,) = load(photo_checkpoint).predict(file := write_images("photos") / "red/00.png")
    with open_page(browser, photo_port) as page:
        expect(page.locator("input[type=file]")).to_be_visible()
        page.evaluate(DROP_FILE_SCRIPT, read_base64(file))
        expect(page.locator("#prediction")).to_have_text(expected["prediction"])
        expect(page.locator("#region")).to_be_visible()


def test_an_image_is_accepted_up_to_the_body_limit(browser, photo_port, photo_checkpoint):
    Image.new("RGB", (64, 48), (200, 40, 40)).save(file := Path("small.jpg"))
    (expected,) = load(photo_checkpoint).predict(file)
    for name, size in (("large.jpg", 8_700_000), ("oversized.jpg", 10_100_000)):
        Path(name).write_bytes(file.read_bytes().ljust(size, b"\0"))
    with open_page(browser, photo_port) as page:
        page.locator("input[type=file]").set_input_files("large.jpg")
        expect(page.locator("#prediction")).to_have_text(expected["prediction"])
        page.locator("input[type=file]").set_input_files("oversized.jpg")
        expect(page.get_by_role("alert")).to_contain_text("10,000,000")


def test_multimodal_form_uploads_its_image(browser, multimodal_flags):
    rows = [{'area "m²"': row.pop("area")} | row for row in make_listing_rows()]
    write_csv("listings.csv", rows)
    run_cli(f"fit {multimodal_flags} --data.text text --trainer.max_epochs 1")
    (expected,) = load(find_latest_file()).predict(rows[:1])
    *columns, image_column, _ = rows[0]
    with run_server() as port, open_page(browser, port) as page:
        for column in columns:
            page.get_by_label(column).fill(str(rows[0][column]))
        page.locator("input[type=file]").set_input_files(rows[0][image_column])
        expect(page.locator("#prediction")).to_have_text(format_number(expected["prediction"]))
        expect(page.locator("#fields span")).to_contain_text([*columns, image_column])


def test_fields_are_ordered_parsed_and_rounded_as_in_files(browser, car_port, car_checkpoint):
    runs_directory = next(path for path in car_checkpoint.parents if path.name == "runs")
    *columns, target = runs_directory.with_name("cars.csv").read_text().splitlines()[0].split(";")
    with open_page(browser, car_port) as page:
        page.get_by_label("mileage").fill("85.000")
        submit_form(page)
        row = dict(page.locator("#fields input").evaluate_all("a => a.map(i => [i.name, i.value])"))
        write_csv("typed.csv", [row], delimiter=";")
        (expected,) = get_predictions("typed.csv", checkpoint=car_checkpoint)
        expect(page.locator("#prediction")).to_have_text(format_number(expected["prediction"]))
        expect(page.locator("#target")).to_have_text(target)
        assert list(row) == columns
        assert page.locator("#warnings p").count() == 0  # so 85.000 and the examples are in range


def test_numbers_are_rounded_as_in_the_report(browser, car_port):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=200) * 10.0 ** rng.integers(-12, 12, 200)).tolist()
    values += [0.0, 1.0, 0.5, 0.99996, 1234.5, 9999.6, 10_000.5, 9.9996e-5, 5_000_000_100.25]
    with open_page(browser, car_port) as page:
        assert page.evaluate("v => v.map(formatNumber)", values) == list(map(format_number, values))


def test_unseen_category_shows_a_warning(browser, car_port):
    with open_page(browser, car_port) as page:
        page.get_by_label("town").fill("Brne")
        submit_form(page)
        expect(page.locator("#warnings p")).to_contain_text(["town: “Brne”"])
        page.get_by_label("town").fill("Bern")
        submit_form(page)
        expect(page.locator("#prediction")).to_be_visible()
        expect(page.locator("#warnings p")).to_have_count(0)


@pytest.mark.parametrize("viewport", [PHONE_VIEWPORT, DESKTOP_VIEWPORT], ids=["phone", "desktop"])
def test_busy_indicator_and_result_scroll_into_view(browser, car_port, gate, viewport):
    with open_page(browser, car_port, viewport) as page:
        submit_form(page)
        expect(page.locator("#prediction")).to_be_in_viewport(ratio=1)
        gate.clear()
        for town in ("Brne", "Crok"):  # the second request supersedes the first
            page.get_by_label("town").fill(town)
            page.get_by_label("town").press("Enter")
            expect(page.get_by_role("status")).to_be_in_viewport()
            expect(page.locator("#prediction")).to_be_hidden()
        gate.set()
        expect(page.locator("#prediction")).to_be_in_viewport(ratio=1)
        expect(page.locator("#warnings")).to_contain_text("Crok")
        expect(page.get_by_role("status")).to_be_hidden()
        page.get_by_label("mileage").fill("many")
        page.get_by_label("mileage").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("mileage")
        expect(page.get_by_role("alert")).to_be_in_viewport()


def test_typed_class_labels_are_not_rounded(browser, typed_model):
    checkpoint, labels = typed_model
    with run_server(checkpoint) as port, open_page(browser, port) as page:
        submit_form(page)
        expect(page.locator("#prediction")).to_be_visible()
        displayed_labels = page.locator(".probability span").all_inner_texts()
        assert sorted(displayed_labels) == [str(label).lower() for label in labels]
        assert page.locator("#prediction").inner_text() == displayed_labels[0]
