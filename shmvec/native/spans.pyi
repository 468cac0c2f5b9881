from typing import final

@final
class Span:
    def __init__(
        self,
        first: int,
        count: int,
        reward_shape: tuple[int, ...] | None,
        resets_next_step: bool,
        resets_same_step: bool,
    ) -> None: ...
