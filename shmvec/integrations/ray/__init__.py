"""Collection on a Ray cluster, and RLlib's env runners on shmvec. It needs the extra `[ray]`."""

from shmvec.errors import needs_extra

with needs_extra("ray"):
    from shmvec.integrations.ray.actor import Fragment
    from shmvec.integrations.ray.collection import Collection, collect
    from shmvec.integrations.ray.rllib import register_env

__all__ = ["Collection", "Fragment", "collect", "register_env"]
