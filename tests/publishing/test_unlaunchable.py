"""An entry that no call could launch is not pinned."""

import pytest

from tests.publishing.test_cuda_sources import small_project

MAP = 'struct alignas(128) M { char b[128]; }; extern "C" __global__ void scale(M m) {}\n'


@pytest.fixture
def project(tmp_path, capsys):
    return small_project(tmp_path / "project", capsys)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("grid = [1]", 'grid = ["n", "width * 4096"]', "to be at most 65,535"),
        ("grid = [1]", "grid = [32]\ncluster = [32]", "at most 16 blocks in a cluster"),
        ("grid = [1]", "grid = [3]\ncluster = [2]", "3 to be a multiple of 2"),
        ("grid = [1]", 'grid = [1]\nshared_bytes = "300000 + n"', "at most 232,448"),
        ('i32 = "n"', 'i32 = "width << 32"', "at most 2,147,483,647"),
    ],
)
def test_a_limit_that_every_call_breaks(project, old, new, said):
    project.edit(old, new)
    assert said in project.refusal()


def test_what_an_older_chip_lacks(project):
    project.edit('"sm_90"', '"sm_80"')
    project.edit("grid = [1]", "grid = [2]\ncluster = [2]")
    assert "a chip that has clusters" in project.refusal()
    project.edit("cluster = [2]", "")
    project.edit('["x", { i32 = "n" }]', '[{ tensor_map = "x", box = [1, 32] }]')
    (project.folder / "scale.cu").write_text(MAP)
    assert "a chip that has tensor maps" in project.refusal()


def test_a_kernel_that_an_entry_never_runs_is_not_held_to_limits(project):
    project.edit("grid = [1]", 'grid = [1, 70000]\nwhen = "width > 32"')
    assert "pinned" in project.publish()


def test_an_authors_own_check_is_left_to_the_check_command(project):
    kernels = "[[launch.main.kernels]]"
    project.edit(kernels, f'[launch.main]\nchecks = ["width < 32"]\n{kernels}')
    assert "pinned" in project.publish()
