"""Block sizes, as Triton wants them: powers of two."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def row_block(width: int) -> int:
    """The features of a row that one program takes: all of them, for any hidden size in use."""
    return min(max(power_of_two(width), 128), 8192)


def row_warps(width: int) -> int:
    """16 features a thread: few enough to finish a lone row quickly, and enough loads in flight for many."""
    return max(1, row_block(width) // 512)
