"""Files and devices that a user names on the command line."""

import os
from pathlib import Path

import pytest

from artifact_loader.publish.publisher import publish
from tests.support.tables import grid_rows, make_draft


@pytest.fixture(
    params=["report -o", "header -o", "check --junit", "bump --to next.toml --body-file"]
)
def write_to(request, command):
    publish([make_draft(grid_rows(["sm_80"], [64]))], "store", "m.toml")
    publish([make_draft([], "other")], "store", "next.toml")
    Path("requirements.toml").write_text('[[require]]\nfamily = "fmha"\nhead_dim = 64\n')
    return lambda path: command(*request.param.split(), path, "-m", "m.toml")


def test_a_link_stays_a_link(write_to):
    Path("link").symlink_to("target")
    assert write_to("link")[0] == 0
    assert Path("link").is_symlink() and Path("target").read_bytes()


def test_a_pipe_is_written_to_and_not_replaced(write_to):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert write_to("pipe")[0] == 0
        assert Path("pipe").is_fifo() and reader.read()


@pytest.mark.parametrize("name", ["m.toml", "requirements.toml", "notes"])
def test_a_strangers_file_stays(write_to, name):
    Path("notes").write_text("# My notes\n")
    before = Path(name).read_text(), Path("m.toml").read_text()
    code, output = write_to(name)
    assert code == 1 and f"{name} exists and is not" in output
    assert (Path(name).read_text(), Path("m.toml").read_text()) == before


def test_an_earlier_output_is_replaced(write_to):
    manifest = Path("m.toml").read_text()
    for _ in range(2):
        Path("m.toml").write_text(manifest)
        assert write_to("output")[0] == 0 and Path("output").read_bytes()


def test_a_folder_is_refused_by_name(write_to):
    before = Path("m.toml").read_text()
    code, output = write_to("store")
    assert code == 1 and "Is a directory: 'store'" in output
    assert Path("m.toml").read_text() == before


@pytest.mark.parametrize("words", ["query", "query fmha", "header", "report"])
def test_an_arch_that_is_none_is_wrong_usage(command, words):
    publish([make_draft(grid_rows())], "store", "m.toml")
    code, output = command(*words.split(), "-m", "m.toml", "--arch", "hopper")
    assert code == 2 and "'hopper' is not an architecture" in output
