from kernel_meta.binaries import find_kernel, read_images

__all__ = ["find_kernel", "read_images"]
