"""Random walks of steps, resets, calls, timeouts, failures, kills and Ctrl-C: see model.py."""

import pytest
from model import walk
from model_fronts import BatchFront, ManagerFront, PoolFront, VectorFront
from model_of_evaluation import walk_evaluation
from support import QUICKEST

failures = pytest.mark.parametrize("restarts", [True, False], ids=["restarts", "errors"])
workers = pytest.mark.parametrize("num_workers", [None, 2, 0])


@workers
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@failures
def test_vector_env(mode, num_workers, restarts, request):
    walk(VectorFront, request, restarts, mode=mode, num_workers=num_workers, context=QUICKEST)


@pytest.mark.parametrize("options", [{"caller_steps": True}, {"max_concurrency": 1}], ids=str)
@failures
def test_vector_env_with(options, restarts, request):
    walk(VectorFront, request, restarts, num_workers=2, context=QUICKEST, **options)


@workers
@failures
def test_pool(num_workers, restarts, request):
    walk(PoolFront, request, restarts, num_workers=num_workers, context=QUICKEST)


@workers
@pytest.mark.parametrize("wait_num", [None, 1])
@failures
def test_manager(wait_num, num_workers, restarts, request):
    walk(
        ManagerFront,
        request,
        restarts,
        wait_num=wait_num,
        num_workers=num_workers,
        context=QUICKEST,
    )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@failures
def test_reset_ahead(mode, restarts, request):
    walk(VectorFront, request, restarts, mode=mode, reset_ahead=True, context=QUICKEST)


@pytest.mark.parametrize("num_workers", [None, 1, 0])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@failures
def test_batched_envs(mode, num_workers, restarts, request):
    walk(BatchFront, request, restarts, mode=mode, num_workers=num_workers, context=QUICKEST)


@workers
def test_evaluation(num_workers, request, tmp_path, caplog):
    caplog.set_level("ERROR", "shmvec")  # a kept record's error would keep its engine's memory
    rounds = request.config.getoption("walk") // 40
    walk_evaluation(tmp_path, request.node.name, rounds, num_workers=num_workers, context=QUICKEST)
