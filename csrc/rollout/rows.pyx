"""`Rows`, the second argument of every policy."""
cimport cython


@cython.final
cdef class Rows:
    """What a policy is told about the rows of its batch, as in `policy(observations, rows)`.

    `len(rows)` is the number of rows, and each array has an entry for each. It can be pickled, for
    a policy server.

    Attributes:
        env_ids: The row's env. They are in ascending order.
        steps: The step that its action is for, from 0 at the start of the rollout. In an
            evaluation and under `shmvec record`, it counts from the start of the episode.
        starts: Whether its observation is the first of an episode.
        trials: In an evaluation, the index of its trial or seed. Under `shmvec record`, a number
            for its episode. In a rollout it is None.
    """

    def __init__(self, env_ids, steps, starts, trials=None, infos=None):
        self.env_ids, self.steps, self.starts, self.trials = env_ids, steps, starts, trials
        self.source = {} if infos is None else infos

    @property
    def infos(self):
        """The infos that came with the observations, from a step or a reset, such as action masks.

        Each key has a column, and Gymnasium's mask `_key` tells which rows have a value. A key that
        no row has is missing. The columns are made only when you read this.
        """
        if callable(self.source):
            self.source = self.source()
        return self.source

    def keep(self, **arrays):
        """Stores arrays or tensors that have an entry for each row, as in `keep(value=values)`.

        They are copied, and come back as NumPy arrays in the rollout's `extras`, indexed like its
        actions. Entries for which a name was not given are zero. Outside a rollout nothing is
        stored, so the same policy can be evaluated.

        Raises `ValueError` for another number of rows, or if a name's entries change their shape.
        """
        if self.keeper is False:
            raise RuntimeError(
                "rows.keep() works only while the policy runs, and not on a copy of the rows")
        if self.keeper is not None:
            self.keeper(arrays)

    def __reduce__(self):
        arguments = self.env_ids, self.steps, self.starts, self.trials, self.infos
        return Rows, arguments, (None if self.keeper is None else False,)

    def __setstate__(self, state):
        (self.keeper,) = state

    def __len__(self):
        return len(self.env_ids)

    def __repr__(self):
        trials = "" if self.trials is None else f", trials={self.trials}"
        return f"Rows(env_ids={self.env_ids}, steps={self.steps}, starts={self.starts}{trials})"
