"""The tile size, and size bucketing."""

TILE_SIZE = 32


def round_up_size(size: int, sizes_per_doubling: int = 4) -> int:
    """Round `size` up to one of `sizes_per_doubling` evenly spaced sizes between consecutive powers of two.

    CPU kernels are built and cached for each distinct shape, so this bounds their number.
    """
    step = max(32, 2 ** (size.bit_length() - 1)) // sizes_per_doubling
    return -(-size // step) * step
