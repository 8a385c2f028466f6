from kernel_meta.binaries import describe_impostor

__all__ = ["describe_impostor"]
