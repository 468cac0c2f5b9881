"""How a value reaches a running worker, with the pipes, sockets and shared memory that it holds."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from shmvec.system.host import host
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib import as_if_starting_a_process, duplicate_for_pickle, reducer_for


class PickledValue:
    """A value that is pickled in the caller now, to be sent to workers later.

    Later changes to the value, or to the variables that it uses, do not affect this copy.
    """

    def __init__(self, value: Any) -> None:
        with io.BytesIO() as file:
            pickler = _Pickler(file)
            with as_if_starting_a_process(lambda number: _Held(host.duplicate(number))):
                pickler.dump(value)
            self._pickled, self._descriptors = file.getvalue(), pickler.descriptors

    def for_one_use(self) -> "SentCopy":
        tickets = [duplicate_for_pickle(each.number) for each in self._descriptors]
        return SentCopy(self._pickled, tickets)


class SentCopy(NamedTuple):
    """A copy of a PickledValue, in the form in which it is sent to a worker.

    Each ticket gives the worker one of the value's descriptors. A ticket can be used only once, so
    the copy can be loaded only once.
    """

    pickled: bytes
    tickets: Sequence[Any]

    def load(self) -> Any:
        return _Unpickler(self).load()


class _Held(Descriptor):
    """The descriptor of a pipe, a socket or shared memory that the pickled value holds."""


class _Pickler(cloudpickle.Pickler):
    """Collects the value's descriptors in `descriptors`, and pickles only the index of each."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.descriptors: list[Descriptor] = []

    def reducer_override(self, value: Any) -> Any:
        reducer = reducer_for(value)
        return super().reducer_override(value) if reducer is None else reducer(value)

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not _Held:
            return None
        self.descriptors.append(value)
        return len(self.descriptors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, sent: SentCopy) -> None:
        super().__init__(io.BytesIO(sent.pickled))
        self._tickets = sent.tickets

    def persistent_load(self, place: int) -> Any:
        return self._tickets[place]
