"""The driver's side: hands out the work in fragments, and takes it back from lost actors."""

import copy
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import ray
from ray import exceptions

from shmvec.engine import check_count
from shmvec.errors import WorkerDiedError
from shmvec.integrations.ray.actor import Actor, ActorSettings, Fragment
from shmvec.system.paths import local_path
from shmvec.system.stdlib import finalizer

logger = logging.getLogger("shmvec")

_IN_FLIGHT = 2  # fragments for each actor, so that it fills one while the other travels
_ACTOR_RESTARTS = 10
_COMPLAIN_EVERY = 15
_WAIT_FOR_A_NODE = 60
_CLOSE_TIMEOUT = 10
_LOSSES = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,  # Ray's memory monitor has killed the actor
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
)


def collect(
    env_fn: Callable[[], gymnasium.Env],
    policy_fn: Callable[[], Callable[..., Any]] | None,
    *,
    num_actors: int = 1,
    envs_per_actor: int = 16,
    fragment_length: int = 128,
    total_steps: int | None = None,
    seed: int | None = None,
    cpus_per_actor: int = 1,
    vector_kwargs: dict[str, Any] | None = None,
    record_to: str | os.PathLike[str] | None = None,
    record_options: dict[str, Any] | None = None,
) -> "Collection":
    """Starts Ray actors that collect rollouts, and returns an iterator of their fragments.

    Without a connection to Ray, it starts a local cluster and ends it afterwards. A request that
    the cluster's nodes cannot hold raises at once, so scale up first. CPUs that are merely in use
    get a warning.

    Args:
        env_fn: Makes an env.
        policy_fn: Runs in each actor and returns the policy, which is called as in `evaluate`:
            `policy(observations, rows)`, or `policy(observations)`. None means random actions.
        num_actors: How many actors to start.
        envs_per_actor: The size of each actor's `ShmVectorEnv`.
        fragment_length: The steps of each env in a fragment. The last fragment may be shorter.
        total_steps: Exactly this many arrive, if it is a multiple of `envs_per_actor`. With None,
            collection goes on until you close or drop the iterator.
        seed: The first env's seed. The other envs count up from it.
        cpus_per_actor: How many CPUs each actor reserves.
        vector_kwargs: Options for `ShmVectorEnv`. Each env has a process of its own by default, and
            `{"num_workers": "auto"}` starts one worker for each of the actor's CPUs.
        record_to: A folder in which each actor records its own run. Fragments then carry no
            observations. Each fragment ends a file, so choose a long `fragment_length`.
        record_options: Options for the `Recorder`.

    An env's exception keeps its type, and names the env and the actor. Ray restarts an actor that
    is lost, or killed by its memory monitor, up to ten times, with fresh random seeds and the
    latest weights, and its unfinished fragments go to whichever actors are running. A recording has
    exactly `total_steps` unless an actor is lost. It may then have up to two fragments more than
    `total_steps`, and in the episodes layout it loses the episodes under way.
    """
    check_count("num_actors", num_actors, 1)
    check_count("envs_per_actor", envs_per_actor, 1)
    check_count("fragment_length", fragment_length, 1)
    check_count("cpus_per_actor", cpus_per_actor, 1)
    for name, value in {"total_steps": total_steps, "seed": seed}.items():
        if value is not None:
            check_count(name, value, 0, " or None")
    settings = ActorSettings(
        env_fn=env_fn,
        policy_fn=policy_fn,
        envs=envs_per_actor,
        cpus=int(cpus_per_actor),
        seed=None if seed is None else int(seed),
        vector_kwargs=vector_kwargs or {},
        record_to=None if record_to is None else local_path(record_to),
        record_options=record_options or {},
    )
    return Collection(settings, num_actors, fragment_length * envs_per_actor, total_steps)


@dataclass
class _Post:
    """An actor and its pending calls, oldest first, each with its number of steps."""

    index: int
    actor: Any
    calls: deque[tuple[Any, int]] = field(default_factory=deque)
    running: bool = False

    def start(self) -> None:
        self.running = False
        # Ray retries `start` until the actor has a place. Lost fragments are the driver's job.
        self.calls = deque([(self.actor.start.options(max_task_retries=-1).remote(), 0)])


class Collection:
    """What `collect` returns: an iterator of fragments.

    It ends its actors when it is exhausted, closed or dropped.
    """

    _users_of_own_cluster = 0

    def __init__(
        self, settings: ActorSettings, actors: int, fragment_steps: int, total: int | None
    ) -> None:
        self.policy_version = 0
        self._weights: list[Any] = []
        self._cpus = settings.cpus
        self._fragment_steps = fragment_steps
        self._unassigned: Any = math.inf if total is None else total
        self._posts: deque[_Post] = deque()
        self._begun = False
        own_cluster = Collection._users_of_own_cluster > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            ray.init(address="local")
        Collection._users_of_own_cluster += own_cluster
        self._finalize = finalizer(self, partial(_close, self._posts, own_cluster), priority=10)
        try:
            if (room := self._room()) < actors:
                raise ValueError(
                    f"the cluster can hold {room} actors of {settings.cpus} CPUs, not {actors}"
                )
            remote: Any = ray.remote(Actor)
            remote = remote.options(
                num_cpus=settings.cpus, max_restarts=_ACTOR_RESTARTS, scheduling_strategy="SPREAD"
            )
            for index in range(actors):
                self._posts.append(_Post(index, remote.remote(index, settings)))
                self._posts[-1].start()
        except BaseException:
            self.close()
            raise

    def push_weights(self, weights: Any) -> int:
        """Gives `weights` to each policy's `set_weights` or `load_state_dict`; returns a version.

        Two fragments for each actor are already in flight, and those keep the old version.
        """
        self._weights = [ray.put(weights)]
        self.policy_version += 1
        return self.policy_version

    def __iter__(self) -> "Collection":
        return self

    def __next__(self) -> Fragment:
        try:
            self._await_first_start()
            while self._unassigned > 0 or any(n for post in self._posts for _, n in post.calls):
                if not self._finalize.still_active():
                    break
                self._assign()
                if (fragment := self._take(self._await_any())) is not None:
                    self._assign()
                    return fragment
        except Exception:
            self.close()
            raise
        self.close()
        raise StopIteration

    def _await_first_start(self) -> None:
        """Gives the actors a moment to start together, or the first could do a short job alone."""
        if self._posts and not self._begun:
            self._begun = True
            calls = [post.calls[0][0] for post in self._posts]
            ray.wait(calls, num_returns=len(calls), timeout=_COMPLAIN_EVERY)
            for post in self._posts:
                if ray.wait([post.calls[0][0]], timeout=0)[0]:
                    self._take(post)
            if waiting := [post.index for post in self._posts if not post.running]:
                logger.warning("actors %s have not started yet; are their CPUs in use?", waiting)

    def _assign(self) -> None:
        for depth in range(_IN_FLIGHT):
            for post in self._posts:
                if post.running and len(post.calls) == depth and self._unassigned > 0:
                    steps = min(self._fragment_steps, self._unassigned)
                    call = post.actor.sample.remote(steps, self.policy_version, self._weights)
                    post.calls.append((call, steps))
                    self._unassigned -= steps

    def _await_any(self) -> _Post:
        posts = {post.calls[0][0]: post for post in self._posts if post.calls}
        start = time.monotonic()
        while not (ready := ray.wait(list(posts), timeout=_COMPLAIN_EVERY)[0]):
            if not any(post.running for post in self._posts):
                waited = time.monotonic() - start
                if waited > _WAIT_FOR_A_NODE and not self._room():
                    raise WorkerDiedError(f"no node with {self._cpus} CPUs is left in the cluster")
                free = ray.available_resources().get("CPU", 0)
                logger.warning("no actor is running after %.0f s; %g CPUs are free", waited, free)
        self._posts.rotate(-1)  # ray.wait favours the first
        return posts[ready[0]]

    def _take(self, post: _Post) -> Fragment | None:
        try:
            fragment = ray.get(post.calls[0][0])
        except exceptions.RayTaskError as error:
            vars(error)["__notes__"] = [*getattr(error, "__notes__", []), f"in actor {post.index}"]
            raise
        except _LOSSES as error:
            if not post.running:
                raise WorkerDiedError(f"actor {post.index} cannot be started: {error}") from error
            logger.warning("actor %d was lost, and Ray is starting it again", post.index)
            self._unassigned += sum(steps for _, steps in post.calls)
            post.start()
            return None
        post.calls.popleft()
        post.running = True
        # Ray's arrays are read-only views of its object store, which may end before they do.
        return copy.deepcopy(fragment)

    def _room(self) -> int:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        return sum(int(node["Resources"].get("CPU", 0) // self._cpus) for node in nodes)

    def close(self) -> None:
        """Closes the envs, and ends the actors and a cluster that `collect` started."""
        self._finalize()

    def __enter__(self) -> "Collection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(posts: deque[_Post], own_cluster: bool) -> None:
    Collection._users_of_own_cluster -= own_cluster
    if not ray.is_initialized():
        return
    for call in [call for post in posts if post.running for call, _ in post.calls]:
        ray.cancel(call)
    # An actor that is killed instead still has its envs closed, by their keeper.
    if closing := [post.actor.close.remote() for post in posts if post.running]:
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_TIMEOUT)
    while posts:
        ray.kill(posts.pop().actor)
    if own_cluster and not Collection._users_of_own_cluster:
        ray.shutdown()
