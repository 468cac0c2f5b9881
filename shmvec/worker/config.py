"""The descriptors that an engine's processes share. The caller opens them; the others inherit."""

from shmvec.native.control_block import Board
from shmvec.system.segment import Descriptor, Segment, bell_pipes, pipe_numbers, sparse_file


class Channels:
    def __init__(self, shares: list[range]) -> None:
        self.shares = shares
        self.control = Segment.create()
        self.slots = Segment.create()  # sized once the spaces are known
        self.spill = sparse_file()
        self.pipes = bell_pipes(1 + len(shares))
        self._nbytes = Board.nbytes(shares[-1].stop, len(shares))
        self.control.allocate(self._nbytes)

    def open_board(self) -> Board:
        memory = self.control.map(self._nbytes)
        envs, workers = self.shares[-1].stop, len(self.shares)
        return Board(memory, self.spill.number, envs, workers, pipe_numbers(self.pipes))

    def close(self) -> None:
        ends: list[Descriptor] = [end for pipe in self.pipes for end in pipe]
        for descriptor in (self.control, self.slots, self.spill, *ends):
            descriptor.close()
