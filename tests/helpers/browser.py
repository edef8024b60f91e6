"""Finds the Chromium in which the tests open reports. As a script, it installs one if need be."""

import os
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


def find_chromium():
    """Return the path of a Chromium that starts: one on the PATH, or Playwright's own, or None."""
    with sync_playwright() as playwright:
        programs = [*NAMES, playwright.chromium.executable_path]
    # Ubuntu's package is a stub that fails where snaps cannot run, so each program is tried.
    for program in filter(None, map(shutil.which, programs)):
        if subprocess.run([program, "--version"], capture_output=True).returncode == 0:
            return program
    return None


def install_chromium():
    if os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "--quiet"])
        subprocess.run(
            ["apt-get", "install", "--yes", "--quiet", "--no-install-recommends", "chromium"],
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        )
    if not find_chromium():
        subprocess.run([sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"])


if __name__ == "__main__" and not find_chromium():
    install_chromium()
    if not find_chromium():
        sys.exit("The tests need Chromium, and none could be installed. Put one on the PATH.")
