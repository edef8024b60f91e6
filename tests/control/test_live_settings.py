"""The settings that change while a server runs, and the file that it follows."""

import gzip
import os
from contextlib import closing

import numpy as np
import pytest
from logs import mutated

from wakman.control.live_settings import LiveSettings
from wakman.control.registry import Registry
from wakman.control.settings import MODES, Settings, sources_of, stray_variables


@pytest.fixture
def start(tmp_path):
    """Start on a file with this content. The result's `edit` writes and follows another."""
    path, started = tmp_path / "settings.yaml", []

    def write(content):
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def starting(content, sources=None, **given):
        write(content)
        settings = Settings(settings_file=str(path), arms=["lru", "arc"], **given)
        live = LiveSettings(settings, Registry(settings), sources or {})
        live.file.close()  # The test reads in its thread's place.
        live.edit = lambda content: (write(content), live.file.read(), live.follow_file())
        started.append(live)
        return live

    return starting


def entry(live, name):
    found = live.report()["settings"][name]
    return found["value"], found["source"]


@pytest.mark.parametrize(
    "content",
    [
        "mode: off\n",
        "mode: OFF",
        '{"mode": "off"}',
        '{\n\t"mode": "off"\n}\n',
        "\ufeff# Set by Åsa.\r\n---\r\nmode:\t'off'  # For now.\r\n\r\n",
        "mode: off\n".encode("utf-16"),
        b"# Set by \xc5sa.\nmode: off\n",
        gzip.compress(b"mode: off\n"),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(start, content):
    live = start(content)
    assert (entry(live, "mode"), live.file.problem) == (("off", "file"), "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no file"),
        ("", "needs lines such as"),
        ("mode=manage", "needs lines such as"),
        ("mode: [", "is no YAML or JSON"),
        ("[" * 5000, "is no YAML or JSON"),
        ("mode: manage\nmode: off", "line 2: mode is given twice"),
        ("mode: mange", "line 1: unknown mode 'mange'"),
        ("mode: false", "unknown mode 'false'"),
        ("mode: [manage]", "takes one value"),
        ("mode: manage\nmod: off", "line 2: unknown setting 'mod'"),
        ("mode: manage\narms: serving", "arms takes a restart"),
        ("mode: manage\npolicy: lfu", "choose from: lru, arc"),
        ("mode: manage\nselector: /etc/passwd", "unknown selector on this server"),
        ("mode: !!python/object/apply:os.getpid []", "takes one value"),
        ("#" * 70_000, "has over 65,536 characters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_edit_changes_nothing_and_says_why(start, content, cause):
    live = start("mode: off")
    live.edit(content)
    assert entry(live, "mode") == ("off", "file") and cause in live.file.problem
    live.edit("mode: observe")
    assert (live["mode"], live.report()["settings_file"]["problem"]) == ("observe", "")


def test_no_damage_to_a_file_raises_or_makes_up_a_mode(start):
    live, rng = start("mode: off"), np.random.default_rng(0)
    for _ in range(300):
        live.edit(mutated(b'# Ours.\nmode: "off"\nselector: auto\npolicy: arc\n', rng))
        assert live["mode"] in ("off", "manage") and live["policy"] in ("arc", None)
        assert "Error" not in live.file.problem


def test_the_later_change_wins_and_an_edit_moves_only_what_it_alters(start):
    live = start("mode: observe", {"mode": "environment"}, mode="off")
    live.change("mode", "manage", "route")
    live.edit("mode: observe  # This is no change.")
    live.edit("mode: observe\npolicy: arc")
    assert (entry(live, "mode"), entry(live, "policy")) == (("manage", "route"), ("arc", "file"))
    live.edit("mode: off\npolicy: arc")
    live.change("selector", "dither", "route")
    assert (entry(live, "mode"), entry(live, "policy")) == (("off", "file"), (None, "route"))
    live.edit("mode: manage")
    live.edit("{}")
    assert entry(live, "mode") == ("off", "environment")
    assert entry(live, "selector") == ("dither", "route")


def test_a_pin_in_the_file_outlasts_an_edit_of_its_selector(start):
    live = start("policy: arc\nselector: auto")
    live.edit("policy: arc\nselector: dither")
    assert (live["selector"], live["policy"]) == ("dither", "arc")
    live.edit("policy: arc")
    assert (live["selector"], live["policy"]) == ("auto", "arc")
    live.edit("selector: dither")
    assert live["policy"] is None


@pytest.mark.parametrize("wanted", MODES)
def test_a_start_on_a_bad_file_never_manages(start, wanted):
    live = start("mode: of", mode=wanted)
    assert live["mode"] == ("off" if wanted == "off" else "observe")
    live.edit("selector: auto")
    assert live["mode"] == wanted


def test_a_mended_file_is_a_later_change_than_the_route(start):
    live = start("mode: [")
    live.change("mode", "manage", "route")
    live.edit("mode: observe")
    assert entry(live, "mode") == ("observe", "file")


def test_a_config_maps_swap_of_links_is_followed(tmp_path):
    def publish(mode):
        (tmp_path / mode).mkdir()
        (tmp_path / mode / "settings").write_text(f"mode: {mode}")
        os.utime(tmp_path / mode / "settings", (0, 0))
        (tmp_path / "new").symlink_to(mode)
        (tmp_path / "new").replace(tmp_path / "..data")

    publish("observe")
    (tmp_path / "settings").symlink_to("..data/settings")
    settings = Settings(settings_file=str(tmp_path / "settings"))
    live = LiveSettings(settings, Registry(settings), {})
    with closing(live.file):
        publish("off")
        live.file.read()
        assert live.follow_file() and live["mode"] == "off" and not live.follow_file()


def test_the_source_of_each_setting_at_the_start_is_told(monkeypatch):
    monkeypatch.setenv("WAKMAN_MODE", "observe")
    monkeypatch.setenv("WAKMAN_MAX_HOLD", "5")
    settings = Settings(mode="observe", max_hold=9)
    live = LiveSettings(settings, Registry(settings), sources_of({"wakman": {"max_hold": 9}}))
    assert entry(live, "mode") == ("observe", "environment")
    assert (entry(live, "max_hold"), entry(live, "arms")[1]) == ((9, "config"), "default")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("WAKMAN_SELECT", "WAKMAN_SELECTOR"),
        ("WAKMAN_ARM", "WAKMAN_ARMS"),
        ("wakman_mode", "WAKMAN_MODE"),
        ("WAKMAN_TOKEN", "WAKMAN_ADMIN_TOKEN"),
    ],
)
def test_an_unknown_variable_is_named_with_the_nearest_and_not_its_value(typed, meant, monkeypatch):
    monkeypatch.setattr(os, "environ", {typed: "secret", meant: "1", "WAKMANY": "1"})
    assert stray_variables() == [
        f"wakman does not know the variable {typed}; the nearest is {meant}"
    ]
