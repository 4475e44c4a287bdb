"""A headless Chromium, and layout checks in it."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE_VIEWPORT = {"width": 390, "height": 700}
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}
FIND_OVERFLOW = """() => {
  const width = document.documentElement.clientWidth;
  const overflows = (element) => {
    const box = element.getBoundingClientRect(), cell = element.closest("td");
    const limit = element.matches(".bar") ? Math.min(width, cell.getBoundingClientRect().right) : width;
    return box.left < 0 || box.right > limit + 0.5;
  };
  const overflowing = [...document.body.querySelectorAll("*")].filter((element) => !element.closest(".matrix") && overflows(element));
  if (document.documentElement.scrollWidth > width) overflowing.push(document.documentElement);
  return overflowing.map((element) => element.outerHTML.slice(0, 80));
}"""


@contextmanager
def open_browser():
    """Yield a Playwright browser, or skip the test if chromium is not on the PATH."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def find_overflow(page):
    """Return the elements that exceed the viewport's width. A confusion matrix may scroll."""
    return page.evaluate(FIND_OVERFLOW)
