"""Runs a workflow file's own steps on this machine, with a bare repository in place of GitHub.

It knows only what our workflows use. Installing is skipped, since the tests' environment has it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

SKIPPED_STEP = "Install artifact-loader"


class StepFailed(Exception):
    pass


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@t", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def evaluate(expression, context):
    def look_up(match):
        if match[0].startswith("'"):
            return match[0]
        value = context
        for key in match[0].split("."):
            value = value.get(key, "") if value else ""
        return repr(value)

    python = re.sub(r"'[^']*'|[a-z][\w.-]*", look_up, expression)
    return eval(re.sub(r"(?<= )(&&|\|\|)(?= )", lambda m: "and" if m[0] == "&&" else "or", python))


def expand(value, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda m: str(evaluate(m[1].strip(), context)), str(value))


class Hub:
    def __init__(self, folder):
        self.folder, self.remote = folder, folder / "remote.git"
        self.pulls_file, self.summary = folder / "pulls.json", folder / "summary.md"
        self.log, self.runners = "", []
        git(folder, "init", "--quiet", "--bare", "--initial-branch=main", self.remote)
        self.pulls_file.write_text("[]")
        gh = folder / "bin/gh"
        gh.parent.mkdir()
        gh.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('gh.py').read_text()}")
        gh.chmod(0o755)

    @property
    def pulls(self):
        return json.loads(self.pulls_file.read_text())

    def trigger(self, event, ref="main", workflow="kernels.yml", secrets=None, **overrides):
        """Runs each job of a workflow that calls reusable ones. `overrides` replace inputs."""
        self.log = ""
        github = {"event_name": event, "ref_name": ref, "token": "a token"}
        github["event"] = {"repository": {"default_branch": "main"}}
        context = {"github": github, "vars": {"ARTIFACT_LOADER": "git+file:///somewhere"}}
        for caller in self._read(ref, f".github/workflows/{workflow}")["jobs"].values():
            if evaluate(caller["if"], context):
                called = self._read(ref, caller["uses"].removeprefix("./"))
                declared = called[True]["workflow_call"]["inputs"]  # YAML reads `on` as true.
                inputs = {name: spec.get("default") for name, spec in declared.items()}
                inputs |= {name: expand(value, context) for name, value in caller["with"].items()}
                inner = {**context, "inputs": inputs | overrides, "secrets": secrets, "needs": {}}
                for name, job in called["jobs"].items():
                    assert job["permissions"].items() <= {
                        *caller["permissions"].items(),
                        ("contents", "read"),
                    }
                    if evaluate(job.get("if", "1"), inner):
                        inner["needs"][name] = {"outputs": self._run_job(job, ref, inner)}

    def _read(self, ref, path):
        return yaml.safe_load(git(self.remote, "show", f"{ref}:{path}"))

    def _run_job(self, job, ref, context):
        machine = Path(tempfile.mkdtemp(dir=self.folder))
        work, temp = machine / "work", machine / "temp"
        temp.mkdir()
        self.runners.append(expand(job["runs-on"], context))
        context = {**context, "steps": {}, "runner": {"temp": str(temp)}}
        for step in job["steps"]:
            if step.get("name") == SKIPPED_STEP or not evaluate(step.get("if", "1"), context):
                continue
            given = {name: expand(value, context) for name, value in step.get("with", {}).items()}
            match step.get("uses", "").partition("@")[0]:
                case "actions/checkout":
                    depth = f"--depth={given.get('fetch-depth', 1)}"
                    git(
                        machine,
                        "clone",
                        "--quiet",
                        depth,
                        f"--branch={ref}",
                        self.remote.as_uri(),
                        work,
                    )
                    if job["permissions"]["contents"] != "write":
                        git(work, "remote", "remove", "origin")
                case "actions/upload-artifact":
                    shutil.copytree(given["path"], self.folder / given["name"], dirs_exist_ok=True)
                case "actions/download-artifact":
                    shutil.copytree(self.folder / given["name"], given["path"])
                case "":
                    variables = {**job.get("env", {}), **step.get("env", {})}
                    variables = {name: expand(value, context) for name, value in variables.items()}
                    outputs = self._run_script(step["run"], variables, work, temp)
                    context["steps"][step.get("id")] = {"outputs": outputs}
        return {name: expand(value, context) for name, value in job.get("outputs", {}).items()}

    def _run_script(self, script, variables, work, temp):
        outputs = temp / "outputs"
        outputs.write_text("")
        path = [self.folder / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        environment = {
            **os.environ,
            **variables,
            "PATH": os.pathsep.join(map(str, path)),
            "RUNNER_TEMP": temp,
            "GITHUB_OUTPUT": outputs,
            "GITHUB_STEP_SUMMARY": self.summary,
            "GITHUB_RUN_ATTEMPT": "1",
            "PULL_REQUESTS": self.pulls_file,
        }
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        done = subprocess.run(shell, cwd=work, env=environment, capture_output=True, text=True)
        self.log += done.stdout + done.stderr
        if done.returncode:
            raise StepFailed(self.log)
        return dict(line.split("=", 1) for line in outputs.read_text().splitlines())
