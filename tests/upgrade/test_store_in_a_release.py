"""Release 0.1.0 made its default store inside the release that was current. No later one may start afresh beside it."""

import os
import subprocess

import pytest

from actorflow._store import location
from actorflow.exceptions import StoreError


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.delenv("ACTORFLOW_STORAGE")
    for number in "123":
        (tmp_path / "my shop/releases" / number / "app").mkdir(parents=True)
    (tmp_path / "my shop/current").symlink_to("releases/3")
    return tmp_path / "my shop"


def make_store(folder, written_at):
    folder.mkdir()
    (file := folder / location.FILE_NAME).write_text(str(written_at))
    os.utime(file, (written_at, written_at))


def follow_the_advice():
    with pytest.raises(StoreError, match="actorflow stop --storage") as refusal:
        location.locate(None)
    subprocess.run(str(refusal.value).splitlines()[2], shell=True, check=True)
    with open(location.file_of(location.locate(None))) as store:
        return str(refusal.value), store.read()


@pytest.mark.parametrize(("old", "now"), [("", ""), ("app", "app"), ("", "app")])
def test_the_refusal_gives_the_command_that_moves_the_last_store(site, monkeypatch, old, now):
    make_store(site / "releases/1" / old / ".actorflow", 2000)
    make_store(older := site / "releases/2" / old / ".actorflow", 1000)
    monkeypatch.chdir(site / "current" / now)
    refusal, store = follow_the_advice()
    assert (str(older) in refusal, store) == (True, "2000")


def test_a_store_that_a_release_only_linked_to_stays_where_it_is(site, monkeypatch):
    make_store(site / "kept", 1000)
    (site / "releases/2/.actorflow").symlink_to("../../kept")
    monkeypatch.chdir(site / "current")
    assert follow_the_advice()[1] == "1000"
    assert (site / "kept" / location.FILE_NAME).exists()
