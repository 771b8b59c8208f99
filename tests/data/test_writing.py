"""What is written stays text, and a run that is stopped or out of room leaves nothing behind."""

import argparse
import errno
import os
import signal
import sys
from pathlib import Path

import pytest

from fastproto.cli.running import run
from fastproto.data.kept_columns import with_kept_columns
from fastproto.data.outputs import claiming_folder
from fastproto.data.writing import replacing, write_rows, write_text

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither these signals nor these locks")


def run_command(function):
    return run(argparse.Namespace(run=lambda _: function()))


@pytest.fixture
def ctrl_c():
    """Sets the handler of Ctrl-C, and undoes that."""
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, before)


@posix
@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN])
def test_sigterm_stops_a_command_and_leaves_no_draft(tmp_path, capsys, ctrl_c, handler):
    def rows():
        yield {"a": 1}
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    ctrl_c(handler)
    assert run_command(lambda: write_rows(tmp_path / "out.csv", rows())) == 130
    assert capsys.readouterr().err == "fastproto: error: interrupted\n"
    assert os.listdir(tmp_path) == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@posix
def test_sigterm_waits_where_ctrl_c_would(ctrl_c):
    noted = []
    ctrl_c(lambda *_: noted.append(True))
    assert run_command(lambda: signal.raise_signal(signal.SIGTERM)) == 0
    assert noted == [True]


@posix
def test_only_abandoned_drafts_are_removed(tmp_path, write):
    write("half", ".out.csv.0123abcd.partial")
    others = [write("", name).name for name in (".other.csv.0123abcd.partial", ".out.csv.notes.partial")]
    with replacing(tmp_path / "out.csv", "w") as slow_writer:
        slow_writer.write("slow")
        write_text(tmp_path / "out.csv", "quick")
    assert (tmp_path / "out.csv").read_text() == "slow"
    assert sorted(os.listdir(tmp_path)) == [*others, "out.csv"]


def test_abandoned_drafts_of_a_folder_and_in_it_are_removed(tmp_path, write):
    write("half", ".run.0123abcd.partial/checkpoint.json")
    write("half", "run/.curve.png.0123abcd.partial")
    with claiming_folder(tmp_path / "run"):
        pass
    assert list(tmp_path.rglob("*")) == [tmp_path / "run"]


def test_a_full_disk_names_the_file_and_keeps_the_old_one(write, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write("old", "out.csv")
    monkeypatch.setattr(os, "fsync", full)
    assert run_command(lambda: write_text(path, "new")) == 1
    assert capsys.readouterr().err == f"fastproto: error: {path}: No space left on device\n"
    assert [x.read_text() for x in path.parent.iterdir()] == ["old"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_device_is_named(monkeypatch, capsys):
    assert run_command(lambda: write_text("/dev/full", "a")) == 1
    assert "/dev/full: No space" in capsys.readouterr().err
    for command in (lambda: print("a"), lambda: write_rows(None, [{"a": "b" * 10**5}])):
        with open("/dev/full", "w") as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", full)
            assert run_command(command) == 1
        assert "standard output: No space" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "is_escaped"),
    [(cell, False) for cell in ("-a7", "-Xk_9-b", "+a7", "@ann", "-7", "a=b")]
    + [(cell, True) for cell in ("=a7", "-a7+1", "-1-1", "@SUM(A1)", "-cmd|' /c x'!A0", "+b!A1", " -a7", "-a7\t=1")],
)
def test_a_kept_cell_is_escaped_only_if_it_could_run(tmp_path, cell, is_escaped):
    rows = with_kept_columns([("query", {"=id": cell})], lambda queries: ({"text": "-a7"} for _ in queries))
    write_rows(tmp_path / "out.csv", rows)
    written = f"'{cell}" if is_escaped else cell
    assert (tmp_path / "out.csv").read_text() == f"'=id,text\n{written},'-a7\n"


def test_a_header_cannot_command_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write_rows(None, [{"\x1b[2J": "\x1b[2J"}])
    assert capsys.readouterr().out == "\\x1b[2J\n\\x1b[2J\n"
