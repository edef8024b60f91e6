import os
import sys
from pathlib import Path

import pytest

# A server would warn of these variables, which only the tests know.
_FOLDERS = {
    name: os.environ.pop(name, "") for name in ("WAKMAN_TRACES", "WAKMAN_GPU_RUNS", "WAKMAN_MODELS")
}


def pytest_collection_finish(session):
    """vLLM picks its platform when it is first imported, which a test with no mark may do."""
    marks = {mark.name for item in session.items for mark in item.iter_markers()}
    if "vllm" in marks and "gpu" not in marks and not session.config.option.collectonly:
        from wakman.rig.in_process import prepare_environment

        prepare_environment(weightless=True)


def _folder_in(variable, contents):
    if not (folder := _FOLDERS[variable]):
        pytest.skip(f"{variable} does not name the folder of {contents}")
    return Path(folder)


@pytest.fixture(scope="session")
def public_traces():
    """The folder of public traces and reference counts that docs/architecture.md describes."""
    return _folder_in("WAKMAN_TRACES", "public traces")


@pytest.fixture(scope="session")
def gpu_runs():
    """The folder of measured runs that docs/architecture.md describes."""
    return _folder_in("WAKMAN_GPU_RUNS", "runs on GPUs")


@pytest.fixture(scope="session")
def public_models():
    """The folder of models' configs that docs/architecture.md describes."""
    return _folder_in("WAKMAN_MODELS", "models' configs")


@pytest.fixture
def own_environment(monkeypatch):
    """`serve` and `doctor` set variables and arguments for vLLM."""
    before = dict(os.environ)
    monkeypatch.setattr(sys, "argv", ["wakman"])
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def gpu():
    import torch

    assert torch.cuda.is_available(), "the tests marked gpu need one"


@pytest.fixture(scope="module")
def open_page():
    """Opens a file in headless Chromium, and fails on an error or a request to anywhere else."""
    from browser import find_chromium
    from playwright.sync_api import sync_playwright

    program = find_chromium()
    assert program, "these tests need Chromium; `python tests/helpers/browser.py` installs one"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)

        def opened(path, width):
            page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("console", lambda message: faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error))
            page.on(
                "request",
                lambda sent: sent.url.startswith(("data:", path.as_uri())) or faults.append(sent),
            )
            page.goto(path.as_uri())
            assert not faults and not page.locator("script").count()
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield opened
