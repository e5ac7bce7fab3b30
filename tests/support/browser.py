"""Headless Chromium that makes no connection of its own."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PROGRAM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)


@contextmanager
def chromium():
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Its sandbox refuses to start as root.
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=PROGRAM, args=FLAGS.split(), chromium_sandbox=not is_root
        )
        yield browser
        browser.close()
