"""`kernel-meta init`, and the workflows that it writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from artifact_loader import Registry
from artifact_loader.cli.main import artifact_sync
from artifact_loader.manifest import parse_manifest
from tests.review.actions import Hub, StepFailed, git
from tests.support import foreign
from tests.support.server import serve

ROOT = Path(__file__).parents[2]
WORKFLOWS = sorted(ROOT.glob(".github/workflows/*.yml"))
needs_jq = pytest.mark.skipif(not shutil.which("jq"), reason="jq is not on PATH")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def start_library(command, folder):
    """As `init` says, with fewer variants."""
    code, text = command("init", "--", folder)
    assert code == 0
    for name in ("family.toml", "requirements.toml"):
        edit(Path(folder, name), "768, 1024, 2048, 4096, 7168, 8192", "768")
    printed = re.findall("^  (kernel-meta .*)", text, re.MULTILINE)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", "\n".join(printed)], env=os.environ | path, capture_output=True, text=True
    )
    assert (done.returncode, len(printed)) == (0, 3), done.stderr
    assert "passed: 14 cells" in done.stdout


@pytest.mark.parametrize("folder", ["my 'new' $library", "-dash"])
def test_the_commands_that_init_prints_work(command, folder):
    start_library(command, folder)


def test_init_keeps_the_users_files(command, tmp_path):
    (tmp_path / "family.toml").write_text("mine")
    (tmp_path / "requirements.toml").symlink_to("elsewhere")
    code, data = command("init", ".", "--json")
    assert (code, data["kept"]) == (0, ["family.toml", "requirements.toml"])
    assert (Path("family.toml").read_text(), Path("elsewhere").exists()) == ("mine", False)
    assert command("init", ".", "--json")[1]["written"] == []


def test_init_takes_the_projects_address(command):
    for url in (
        "https://me:secret@host/a",
        "https://host/${{ secrets.X }}",
        "host",
        "https://h/a\nb",
    ):
        code, text = command("init", "no", "--loader-url", url)
        assert (code, "secret" in text, Path("no").exists()) == (2, False, False)
    assert command("init", ".", "--loader-url", "https://git.example/a/b.git@0123abc")[0] == 0
    jobs = yaml.safe_load(Path(".github/workflows/kernels.yml").read_text())["jobs"]
    assert {job["with"]["loader"] for job in jobs.values()} == {
        "git+https://git.example/a/b.git@0123abc"
    }


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_passes_here_and_in_a_new_library(command, tmp_path):
    command("init", "library")
    shutil.copytree(ROOT / ".github", tmp_path / "ours/.github")
    for folder in ("library", "ours"):
        git(folder, "init", "--quiet")
        done = subprocess.run(["actionlint"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_jobs_have_least_permissions_pinned_actions_and_inputs_as_data(path):
    workflow = yaml.safe_load(path.read_text())
    assert workflow["permissions"] == {}
    for job in workflow["jobs"].values():
        scripts = "".join(step.get("run", "") for step in job.get("steps", []))
        assert "${{" not in scripts
        if "write" in job["permissions"].values():
            assert not re.search("pip|kernel-meta", scripts)
        for step in job.get("steps", []):
            assert "run" in step or re.fullmatch(r"actions/[\w-]+@[0-9a-f]{40}", step["uses"])


@pytest.fixture
def hub(command, tmp_path):
    start_library(command, "library")
    hub = Hub(tmp_path)
    git("library", "init", "--quiet", "--initial-branch=main")
    git("library", "remote", "add", "origin", hub.remote)
    push()
    return hub


def push(branch="main"):
    git("library", "add", "--all")
    git("library", "commit", "--quiet", "--message=change")
    git("library", "push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")


@needs_jq
def test_an_update_becomes_one_pull_request_that_passes_the_presence_check(hub):
    hub.trigger("workflow_dispatch")
    assert (hub.pulls, git(hub.remote, "branch")) == ([], "* main")

    fork = {"number": 1, "state": "open", "head": "kernel-update", "isCrossRepository": True}
    hub.pulls_file.write_text(json.dumps([fork]))
    spec = Path("library/family.toml")
    for widths, added in ("768, 512", 10), ("768, 512, 256", 20):
        spec.write_text(re.sub(r"hidden = \[.*?\]", f"hidden = [{widths}]", spec.read_text()))
        push()
        hub.trigger("push")
        untouched, pull = hub.pulls
        assert (untouched, pull["base"]) == (fork, "main")
        assert pull["title"] == f"Update add_rmsnorm: {added} added"
        assert f"passed: 14 cells in 1 requirement, {added + 10} blobs proved" in pull["body"]
        assert git(hub.remote, "log", "--format=%s", "main..kernel-update") == pull["title"]
    changed = git(hub.remote, "diff", "--name-only", "main", "kernel-update").split()
    assert {name.split("/")[0] for name in changed} == {"manifest.toml", "store"}

    hub.trigger("pull_request", "kernel-update")
    assert "| `add_rmsnorm` | 20 | 0 | 0 |" in hub.summary.read_text()
    with pytest.raises(StepFailed, match="only this workflow uses"):
        hub.trigger("push", branch="main")


def test_a_lost_kernel_stops_both_workflows(hub, command):
    edit(Path("library/family.toml"), '"sm_90", ', "")
    push()
    with pytest.raises(StepFailed, match=r"::error file=requirements.toml,line=3.*arch=sm_90"):
        hub.trigger("push")
    assert (hub.pulls, git(hub.remote, "branch")) == ([], "* main")

    command("publish", "library", "--store", "library/store", "-m", "library/manifest.toml")
    push("by-hand")
    with pytest.raises(StepFailed, match="FAILED: 14 cells in 1 requirement, 2 failing"):
        hub.trigger("pull_request", "by-hand")
    assert "**Breaking:** 2 requests" in hub.summary.read_text()


@needs_jq
def test_an_import_to_an_outside_store_with_awkward_inputs(hub, tmp_path):
    source, store = "-a $(touch ran) wheel.whl", str(tmp_path / "outside store")
    foreign.write_wheel(Path("library", source), foreign.fmha_folder())
    push()
    secrets = {"store-environment": f"ARTIFACT_LOADER_STORES={store},store\r\n\nOTHER=a=b\n"}
    hub.trigger("push", secrets=secrets, build="", store=store, **{"import": source})
    assert git(hub.remote, "diff", "--name-only", "main", "kernel-update") == "manifest.toml"
    pins = parse_manifest(git(hub.remote, "show", "kernel-update:manifest.toml"), "m").pins
    assert (list(pins), list(tmp_path.rglob("ran"))) == (["add_rmsnorm", "fmha"], [])
    assert "::add-mask::a=b\n" in hub.log
    with pytest.raises(StepFailed, match="Give one of the inputs"):
        hub.trigger("push", build="")


def proposed_pins(hub):
    return parse_manifest(git(hub.remote, "show", "kernel-update:manifest.toml"), "m").pins


@needs_jq
@pytest.mark.parametrize("given", ["artifacts", "flashinfer"])
def test_what_flashinfer_pins_is_imported_from_its_repository_and_signed(
    hub, tmp_path, monkeypatch, given
):
    files = foreign.flashinfer_release()
    monkeypatch.delenv("FLASHINFER_CUBINS_REPOSITORY", raising=False)
    assert artifact_sync(["keygen", "key"]) == 0
    with serve(foreign.write_tree(tmp_path / "cubins", files)) as repository:
        foreign.write_tree(Path("library/fi"), foreign.flashinfer_python(files, repository.url))
        push()
        inputs = {"artifacts": "fi/artifacts.py", "import": repository.url}
        inputs = inputs if given == "artifacts" else {"flashinfer": "fi"}
        secrets = {"signing-key": Path("key").read_text()}
        exclude = "here.so\n\nkernel.*1.cubin"
        hub.trigger("push", secrets=secrets, build="", prefix="fi_", exclude=exclude, **inputs)
    assert {"add_rmsnorm", "fi_fmha", "fi_gemm"} <= proposed_pins(hub).keys()
    git(tmp_path, "clone", "--quiet", "--branch=kernel-update", hub.remote, "merged")
    monkeypatch.setenv("ARTIFACT_LOADER_TRUSTED_KEYS", "key.pub")
    assert len(Registry("merged/manifest.toml")["fi_deep_gemm"]) == 1
    assert "PRIVATE KEY" not in hub.log


@needs_jq
def test_a_recording_runs_on_the_given_runner_and_its_command_stays_text(hub, tmp_path):
    # Recording needs a GPU, so this stands in: it runs the command, and imports what that made.
    recorder = tmp_path / "bin/kernel-meta"
    real = Path(sys.executable).with_name("kernel-meta")
    recorder.write_text(
        f'#!/bin/bash -e\n[ "$1" = record ] || exec {real} "$@"\n'
        f'printf "%s\\n" "$@" >{tmp_path}/words\n"${{@:6}}"\nexec {real} import "$2" "$3" made\n'
    )
    recorder.chmod(0o755)
    foreign.write_tree(tmp_path / "it's $here", foreign.fmha_folder())
    inputs = {"build": "", "arch": "sm_90", "runner": "gpu-h100"}
    command = f"""cp -r "{tmp_path}/it's \\$here" made # ${{{{ secrets.token }}}} $(touch ran)"""
    with pytest.raises(StepFailed):
        hub.trigger("push", record=f"{command}\nfalse | true\ntrue", **inputs)
    assert not hub.pulls
    hub.trigger("push", record=command, **inputs)
    words = (tmp_path / "words").read_text().splitlines()
    assert (words[3:5], words[-1], list(tmp_path.rglob("ran"))) == (
        ["--arch=sm_90", "--"],
        command,
        [],
    )
    assert hub.runners[-2:] == ["gpu-h100", "ubuntu-24.04"]
    assert len(hub.pulls) == 1 and "fmha" in proposed_pins(hub)
