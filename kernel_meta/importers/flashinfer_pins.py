from kernel_meta.importers.flashinfer.pins import read_pins

__all__ = ["read_pins"]
