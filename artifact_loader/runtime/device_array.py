"""An array on the GPU, for programs that have no framework."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from artifact_loader.runtime import _runner
from artifact_loader.runtime.gpus import Gpu, current_gpu
from kernel_meta.dtypes import dtype_name
from kernel_meta.errors import LaunchError

if TYPE_CHECKING:
    from numpy.typing import NDArray


@functools.cache
def numpy_dtypes() -> dict[str, Any]:
    import numpy

    return {dtype_name(dtype): dtype for dtype in map(numpy.dtype, "?bhilBHILefd")}


class DeviceArray:
    """It is contiguous and uninitialised. Copying and freeing it wait for all the GPU's work."""

    def __init__(self, shape: Sequence[int], dtype: object, gpu: Gpu | None = None) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype_name(dtype)
        self.gpu = gpu or current_gpu()
        self.nbytes = math.prod(self.shape) * _runner.itemsize(self.dtype)
        if min(self.shape, default=0) < 0 or self.nbytes >> 63:
            raise LaunchError(f"an array cannot have the shape {self.shape}")
        self.address = _runner.allocate(*self.gpu, max(self.nbytes, 1))
        weakref.finalize(self, _runner.release, *self.gpu, self.address).atexit = False

    @classmethod
    def from_numpy(cls, array: NDArray[Any], dtype: object = None) -> DeviceArray:
        """`dtype` says what the same bits mean, for one that NumPy lacks: `bf16` for a `uint16`."""
        source = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
        made = cls(source.shape, source.dtype if dtype is None else dtype)
        if made.nbytes != source.nbytes:
            raise LaunchError(f"{made.dtype} and {source.dtype} differ in size")
        _runner.copy(*made.gpu, made.address, source.ctypes.data, made.nbytes)
        return made

    def to_numpy(self) -> NDArray[Any]:
        """A dtype that NumPy lacks comes back as unsigned integers with the same bits."""
        import numpy

        same_bits = f"u{_runner.itemsize(self.dtype)}"
        array = numpy.empty(self.shape, numpy_dtypes().get(self.dtype, same_bits))
        _runner.copy(*self.gpu, array.ctypes.data, self.address, self.nbytes)
        return array

    def __dlpack_device__(self) -> Gpu:
        return self.gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
        max_version: object = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.gpu:
            raise BufferError(f"{self!r} cannot move to the device {dl_device}; use to_numpy()")
        if copy:
            return self.__copy__().__dlpack__()
        if stream not in (None, -1, 0, 1):  # Only the default stream is ordered after its work.
            _runner.wait(*self.gpu)
        return _runner.export_tensor(self, self.address, self.shape, self.dtype, *self.gpu)

    def __copy__(self) -> DeviceArray:
        made = DeviceArray(self.shape, self.dtype, self.gpu)
        _runner.copy(*self.gpu, made.address, self.address, self.nbytes)
        return made

    def __deepcopy__(self, memo: object) -> DeviceArray:
        return self.__copy__()

    def __reduce__(self) -> tuple[object, ...]:
        """The values travel, since an address means nothing once its owner is gone."""
        return DeviceArray.from_numpy, (self.to_numpy(), self.dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on GPU {self.gpu.number}>"
