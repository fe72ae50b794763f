def instruction_sets() -> list[str]: ...
def sum_of_squares(
    work: tuple[int, int, int, int], variant: tuple[int, ...], isa: str, threads: int, /
) -> float: ...
def adam(
    work: tuple[int, int, int, int],
    variant: tuple[int, ...],
    isa: str,
    threads: int,
    inputs: tuple[int, int, float, int, bool],
    /,
) -> float: ...
