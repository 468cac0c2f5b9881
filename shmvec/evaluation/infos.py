"""`rows.infos` in an evaluation. No info leaves its worker until the policy has asked for one."""

from typing import Any

from shmvec.engine import Call, Engine
from shmvec.evaluation.player import Player
from shmvec.native.infos import merge_dicts

_SHARE = Call("the info", Player.share_infos, ())


class InfosLost(BaseException):
    """An env has failed when it was asked for its info. This passes through the user's policy."""


class BatchInfos:
    """Gives one batch's infos when it is called. `replies` has the info of each env's Player."""

    def __init__(self, engine: Engine, envs: list[int], replies: list[dict[str, Any]]) -> None:
        self._engine: Engine | None = engine
        self._replies = dict(zip(envs, replies, strict=True))
        self._was_read = False

    def __call__(self) -> dict[str, Any]:
        self._was_read = True
        if silent := [env for env, reply in self._replies.items() if "info" not in reply]:
            if self._engine is None:
                raise RuntimeError("in an evaluation, read rows.infos while the policy runs")
            try:
                infos = self._engine.call(dict.fromkeys(silent, _SHARE))
            except Exception as error:
                raise InfosLost(error) if hasattr(error, "env_id") else error  # noqa: B904
            for env, info in zip(silent, infos, strict=True):
                self._replies[env]["info"] = info
        return merge_dicts([reply["info"] or {} for reply in self._replies.values()])

    def close(self) -> bool:
        """Says that the envs are about to go on. Returns whether the infos have been read."""
        self._engine = None
        return self._was_read
