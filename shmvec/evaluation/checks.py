"""The state of a task's seed check, and the errors with which the two checks refuse a task."""

from pathlib import Path

from shmvec.evaluation.traces import Trace

MAX_STEPS = 1000  # the most steps of an episode that the seed check repeats

_CAUSES = """The likely causes, with more in docs/guides/evaluation.md:
- The env ignores its seed, as Meta-World's do, or draws something when it is built. Have its \
reset() choose from the seed.
- A wrapper carries state over a reset, as EpisodicLifeEnv does. Remove it.
- A normaliser still learns. Set its update_running_mean to False.
- The simulator's first reset differs from later ones. Call reset(seed=0) once in env_fn.
- The simulator keeps some state over a reset. Have reset() build it anew.
- MuJoCo's free camera is placed at the first frame. Give default_camera_config a "lookat".
- A reset moves things in MuJoCo that the first frame does not show yet. Call mj_forward after it.
"""
_ONE_SIMULATOR = """- All envs drive the same outside simulator. Pass num_envs=1, or have the \
factory choose a simulator by shmvec.env_index().
"""
_SHARING = "- The envs share a process, and its state. Leave num_workers at None.\n"

# A note for an env's error.
WHILE_RESUMING = "This stored trial was run again as a check, which check_resume=False leaves out."


class Unrepeatable(Exception):
    """Two runs of one trial in this call differ. The argument says where."""


class Changed(Exception):
    """A stored trial no longer ends as it did. The argument says what differs."""

    causes = "So the policy, the env, `success` or `observe` has changed, or is random."


class EnvChanged(Changed):
    """The stored actions have other results now."""

    causes = "So the env, `success` or `observe` has changed, or does not follow from the seed."


class PolicyChanged(Changed):
    """The policy answers differently now."""

    causes = (
        "So the policy has changed. Or it keeps state that it does not clear at rows.starts, or "
        "draws random numbers that follow neither from its rows nor from the global generators, or "
        "another thread keeps drawing from those."
    )


class SeedCheck:
    """The check that an episode of a task depends on its seed alone, while it is under way.

    One env *plays* the checked trial, and leaves a trace. Every other new env *probes*: before its
    own trial, it is reset as for the checked trial, and one such env is reset twice. Probing finds
    most faults before any step. Finally an env that has already played an episode *replays* the
    trace.
    """

    def __init__(self, trial: int) -> None:
        self.trial = trial
        self.player: int | None = None
        self.start: Trace | None = None  # the reset alone, from whichever env was reset first
        self.trace: Trace | None = None  # set once the player has got far enough
        self.is_being_replayed = False
        self._probes = ["in two envs", "when one env is reset twice"]

    def next_probes(self) -> list[str]:
        """For a new env: what each of its extra resets tests, in words for an error."""
        probes, self._probes = self._probes, self._probes[:1]
        return probes


def unrepeatable(what: str, finding: Unrepeatable, several: bool, shared: bool) -> ValueError:
    """The error for a failed seed check in the episode `what`.

    `several` tells whether there may be more than one env, and `shared` whether envs share a
    process.
    """
    return ValueError(
        f"an evaluation needs an env whose episode depends on its seed alone, but in {what}, "
        f"{finding}. {_CAUSES}{_ONE_SIMULATOR * several}{_SHARING * shared}"
        "To evaluate the env as it is, pass check_seeds=False."
    )


def changed(folder: Path, what: str, finding: Changed) -> ValueError:
    """The error for a stored trial, `what`, that no longer repeats."""
    return ValueError(
        f"{folder} holds the results of another evaluation: when {what} is run again, {finding}. "
        f"{finding.causes} Use another folder as `out`. To count the stored trials all the same, "
        "pass check_resume=False."
    )
