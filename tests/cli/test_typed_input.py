"""Durations and folders that would destroy or misplace data are refused."""

import os

import pytest

import actorflow as af
from actorflow._display import duration, parse_since
from actorflow._store import location
from actorflow.exceptions import StoreError


@pytest.fixture(autouse=True)
def empty_folder(project, monkeypatch):
    monkeypatch.chdir(project.path)


@pytest.mark.parametrize("text", ["1M", "6 M", "1M2w", "2w1M", "1MS"])
@pytest.mark.parametrize("read", [duration, parse_since])
def test_what_means_months_elsewhere_is_not_a_duration(read, text):
    with pytest.raises(ValueError, match=r"could mean months.*write \d+d"):
        read(text)


def test_other_capitals_are_durations():
    assert list(map(duration, ["1m", "1Min", "2 MINUTES", "1H30M", "1D", "5S"])) == [60, 60, 120, 5400, 86400, 5]


@pytest.mark.parametrize("command", ["workflow prune --older-than", "start --retention"])
def test_no_command_deletes_by_a_capital_m(project, command):
    assert "30d for those, or 1m for minutes" in project.cli(*command.split(), "1M", code=2).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("postgres:/app:hunter2@db/shop", "mistyped URL"),
        ("postgresql//app:hunter2@db/shop", "mistyped URL"),
        ("postgresql+asyncpg;//db/shop", "mistyped URL"),
        ("postgresql:db", "mistyped URL"),
        ("potsgres:/db/shop", "mistyped URL"),
        ("DATABASE_URL=postgresql://app:hunter2@db/shop", "mistyped URL"),
        ("://app:hunter2@db/shop", "mistyped URL"),
        ("sqlite:/shop.db", "mistyped URL"),
        ("SQLite:shop.db", "mistyped URL"),
        ("app:hunter2@db/shop", "no scheme"),
        ("app:$hunter2/x@db", "no scheme"),
        ("//app:hunter2@db/shop", "no scheme"),
        ("app@db/shop", "no scheme"),
        ("db.internal:5432/shop", "no scheme"),
        ("Host=db;Password=hunter2", "connection string"),
        (":memory:", "in memory"),
        ("file::memory:?cache=shared", "in memory"),
        ("$HOME/store", r"holds \$HOME,"),
        ("/srv/${APP}/store", r"holds \$\{APP\},"),
        ("%APPDATA%/store", "holds %APPDATA%,"),
        ("sqlite:///$HOME/shop.db", r"holds \$HOME,"),
        ("~nobody-at-all/store", "holds ~nobody-at-all,"),
    ],
)
def test_a_mistyped_store_is_refused_without_showing_its_password(text, cause):
    with pytest.raises(StoreError, match=cause) as refusal:
        af.init(storage=text)
    assert "hunter2" not in str(refusal.value)
    assert os.listdir() == []


@pytest.mark.parametrize("text", ["postgres", "sqlite/data", "./db:5432/x", "a@b", "50% of $5", "2027-01-31T12:00:00"])
def test_odd_names_of_folders_are_accepted(text):
    assert location.shown(location.locate(text)) == os.path.realpath(text)


@pytest.mark.parametrize("text", ["postgres:/db/shop", ":memory:", "$HOME/store"])
def test_a_store_that_was_made_at_a_mistyped_path_still_opens(project, text):
    project.cli("db", "upgrade", "--storage", "made")
    os.renames("made", text)
    assert location.shown(location.locate(text)) == os.path.realpath(text)


def test_an_unexpanded_folder_for_large_values_is_refused(monkeypatch):
    monkeypatch.setenv("ACTORFLOW_TEMP_DIR", "$SCRATCH/values")
    with pytest.raises(ValueError, match=r"ACTORFLOW_TEMP_DIR holds \$SCRATCH"):
        af.init()
