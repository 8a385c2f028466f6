"""The examples of docs/reviewing.md."""

from kernel_meta.analysis.presence import read_requirements
from tests.support.pages import ROOT, examples, run_shell


def example(language):
    return examples("docs/reviewing.md", language)[0]


def test_the_commands_and_then_the_pytest_example(tmp_path):
    for name, language in ("pytest.ini", "ini"), ("test_models.py", "python"):
        (tmp_path / "library").mkdir(exist_ok=True)
        (tmp_path / "library" / name).write_text(example(language))
    script = example("sh") + "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -p kernel_presence_plugin"
    output = run_shell(script, tmp_path)
    assert "Update add_rmsnorm: 10 added" in output
    assert "2 passed" in output


def test_the_requirements_here_and_in_manifests(tmp_path):
    (tmp_path / "example.toml").write_text(example("toml"))
    assert [one.kind for one in read_requirements(tmp_path / "example.toml")] == [
        "require",
        "forbid",
    ]
    shipped = read_requirements(*ROOT.glob("manifests/*.requirements.toml"))
    assert {"fmha", "add_rmsnorm", "deep_gemm"} <= {one.family for one in shipped}
