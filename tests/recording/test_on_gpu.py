import sys

import pytest

pytestmark = pytest.mark.gpu


def test_recorded_kernels_give_right_results_with_no_compiler(empty):
    program = sys.executable, "on_gpu.py"
    empty.meta("record", "--store", "store", "-m", empty.manifest, "--", *program, "recorded")
    served = {"ARTIFACT_LOADER_MANIFESTS": empty.manifest, "ARTIFACT_LOADER_ON_MISS": "error"}
    no_compiler = {"CC": "false", "TRITON_CACHE_DIR": empty.manifest / "cannot-be-made"}
    done = empty.command(*program, "captured", "recorded", "unrecorded", **served, **no_compiler)
    assert "artifact-loader" not in done.stderr
    # Inductor compiles for itself, beside what is served.
    empty.command(*program, "recorded", "compiled", "recorded", **served)
