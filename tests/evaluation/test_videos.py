"""Videos show every step of the trials that were asked for."""

from functools import partial

import av
import numpy as np
import psutil
import pytest
from suites_of_tasks import TRIALS, Reach, check_equal, in_chunks, suite, tasks
from support import run_script

from shmvec.evaluation.video import Video


def frames(path):
    with av.open(str(path)) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


@pytest.mark.parametrize("videos", ["failures", "ALL"])
def test_a_video_for_each_such_trial(videos, tmp_path):
    result = suite(policy=in_chunks(8), chunk=8, out=tmp_path, videos=videos)
    check_equal(result, chunk=8)
    assert list(result.videos) == np.flatnonzero(~result.successes | (videos == "ALL")).tolist()
    assert sorted((tmp_path / "videos").iterdir()) == list(result.videos.values())
    for trial, path in result.videos.items():
        shades = frames(path).mean((1, 2, 3))
        np.testing.assert_allclose(shades, 5 * np.arange(result.lengths[trial] + 1), atol=3)
        with av.open(str(path)) as file:
            assert file.streams.video[0].average_rate == 10


def test_a_name_stays_text_and_sides_may_be_odd(tmp_path):
    names = ["../../up", "ALE/Pong-v5", "ale/pong-v5", "/", "%d\0 $(x)", "語" * 300, ""]
    named = dict.fromkeys(names, partial(Reach, size=(5, 7)))
    out = tmp_path / "pipe:1 %03d"
    result = suite(named, trials=[(name, 0) for name in names], out=out, videos="all", max_steps=2)
    assert sorted(tmp_path.rglob("*.mp4")) == list(result.videos.values())
    assert {path.parent for path in result.videos.values()} == {out / "videos"}
    assert [frames(path).shape for path in result.videos.values()] == [(3, 6, 8, 3)] * len(names)
    assert result.videos[1].name == "1-ALE_Pong-v5-seed0.mp4"


def test_a_trial_that_raises_keeps_its_video_so_far(tmp_path):
    named = tasks(lambda event, env: event == "step" and 1 / (env.steps - 4))
    result = suite(named, trials=TRIALS[:1], out=tmp_path, videos="failures", on_error="record")
    assert list(result.errors) == [0] and len(frames(result.videos[0])) == 4


@pytest.mark.parametrize("frame", [None, np.zeros((4, 4, 3)), [np.zeros((4, 4, 3), np.uint8)]])
def test_an_env_without_images_is_no_failed_trial(frame, tmp_path):
    named = tasks(lambda event, env: setattr(env, "render", lambda: frame))
    with pytest.raises(ValueError, match=r"(?s)rgb_array.*task '"):
        suite(named, out=tmp_path, videos="all", on_error="record")
    assert not (tmp_path / "trials.jsonl").exists()


def test_memory_does_not_grow_with_the_frames(tmp_path):
    image, sizes = np.zeros((128, 128, 4), np.uint8), []
    video = Video(str(tmp_path / "long.mp4"), image, None)
    for step in range(1500):
        video.add(image + step % 256)
        sizes.append(psutil.Process().memory_info().rss)
    video.finish(keep=True)
    assert sizes[-1] - sizes[200] < 10e6 and len(frames(tmp_path / "long.mp4")) == 1501


@pytest.mark.posix("fork")
@pytest.mark.parametrize("thread", ["main", "other"])
def test_after_the_script_has_used_the_encoders_library(thread, tmp_path):
    """Its converter is local to a thread, and has threads that a fork leaves behind."""
    source = """
        import av, threading
        from suites_of_tasks import *
        frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), "rgb24")
        frame.reformat(format="yuv420p")
        def run():
            print(len(suite(trials=TRIALS[:2], out="out", videos="all", context="fork").videos))
        run() if sys.argv[1] == "main" else (thread := threading.Thread(target=run)).start()
        sys.argv[1] == "main" or thread.join()
    """
    assert run_script(tmp_path, source, thread, cwd=tmp_path) == "2\n"
