"""Starts a TensorBoard server on loopback, and Chromium."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest

TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def launch_chromium():
    """Launch the Chromium on PATH, restricted to loopback."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    playwright.expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = driver.chromium.launch(executable_path=path, args=flags)
        yield browser
        browser.close()


def new_page(browser, width=1400, height=900, **options):
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    return page


@contextlib.contextmanager
def serve_tensorboard(log_directory, *, load_fast=True):
    """Serve `log_directory` and yield the address. `load_fast` selects the Rust server instead of the Python one."""
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        str(log_directory),
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    with subprocess.Popen([*command, f"--load_fast={load_fast}".lower()], stderr=subprocess.PIPE, text=True) as server:
        try:
            stderr_text = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+/", stderr_text)):
                line = server.stderr.readline()
                assert line, f"TensorBoard did not start: {stderr_text}"
                stderr_text += line
            yield address[0]
        finally:
            server.kill()  # It may ignore SIGTERM. The Rust server exits when its parent does.


def query_tensorboard(address, route, **query):
    """GET a route of the server's data API and return the parsed JSON."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{address}data/{route}?{urllib.parse.urlencode(query)}", timeout=TIMEOUT_SECONDS) as response:
        return json.load(response)


def wait_for_scalar(address, tag):
    """Wait until the server has loaded `tag`, and return the name of the run that has it."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (runs := [run for run, tags in query_tensorboard(address, "plugin/scalars/tags").items() if tag in tags]):
        assert time.monotonic() < deadline, f"TensorBoard did not load {tag} within {TIMEOUT_SECONDS} seconds"
        time.sleep(0.2)
    return runs[0]
