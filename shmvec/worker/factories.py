"""How a factory reaches a worker that has not inherited it, at the start and after a restart."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from shmvec.system.segment import Descriptor, duplicate
from shmvec.system.stdlib import as_if_starting_a_process, duplicate_for_pickle, reducer_for
from shmvec.worker.config import EnvFn


class FactorySnapshot:
    """In the caller: a factory as it is now, whatever becomes of the variables that it uses."""

    def __init__(self, factory: EnvFn) -> None:
        with io.BytesIO() as file:
            pickler = _Pickler(file)
            with as_if_starting_a_process(lambda number: _Held(duplicate(number))):
                pickler.dump(factory)
            self._pickled, self._descriptors = file.getvalue(), pickler.descriptors

    def for_one_build(self) -> "SentFactory":
        tickets = [duplicate_for_pickle(each.number) for each in self._descriptors]
        return SentFactory(self._pickled, tickets)


class SentFactory(NamedTuple):
    """It can be loaded once, since a ticket for a descriptor can be used once."""

    pickled: bytes
    tickets: Sequence[Any]

    def load(self) -> EnvFn:
        return _Unpickler(self).load()


class _Held(Descriptor):
    """That of a pipe, a socket or shared memory which the factory holds."""


class _Pickler(cloudpickle.Pickler):
    """Leaves the descriptors out, and writes the place of each in `descriptors`."""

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
    def __init__(self, factory: SentFactory) -> None:
        super().__init__(io.BytesIO(factory.pickled))
        self._tickets = factory.tickets

    def persistent_load(self, place: int) -> Any:
        return self._tickets[place]
