"""Takes a cubin, fatbin, PTX file or code object that was built elsewhere."""

from __future__ import annotations

from artifact_loader.build.builders.base import Builder, BuildJob, Built
from kernel_meta import limits
from kernel_meta.errors import InputError
from kernel_meta.userfiles import check_keys


class PrebuiltBuilder(Builder):
    def fingerprint(self, job: BuildJob) -> None:
        check_keys(job.build, f"{job.where}: build", ["file"], ["symbol"])

    def build(self, job: BuildJob) -> Built:
        path = job.folder / str(job.text("file"))
        try:
            if path.stat().st_size > limits.BLOB_BYTES:
                raise InputError(f"{path} is over the limit of {limits.BLOB_BYTES} bytes")
            return Built(path.read_bytes(), job.text("symbol"))
        except OSError as error:
            raise InputError(f"{job.where}: cannot read {path}: {error.strerror}") from None
