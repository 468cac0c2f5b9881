"""In the worker: encodes a trial's frames as they come, so that memory does not grow with them."""

import contextlib
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from shmvec.errors import ScoringError, needs_extra
from shmvec.system.paths import publish

UNFINISHED = ".part"  # the suffix of a video that is still being written
_DEFAULT_FPS = 30


def encoder_library() -> Any:
    with needs_extra("video"):
        import av
    return av


class Video:
    """An H.264 MP4, which appears under `path` only when it is whole."""

    def __init__(self, path: str, first_frame: Any, fps: Any) -> None:
        self._av = encoder_library()
        self._path = Path(path)
        # The draft's name has the pid in it, since a worker of a run that was killed may still be
        # closing its own video of this trial.
        self._draft = self._path.with_suffix(f".{os.getpid()}{UNFINISHED}")
        height, width, _ = _rgb(first_frame).shape
        rate = Fraction(float(fps or _DEFAULT_FPS)).limit_denominator(1001)
        with self._writing():
            self._file = self._av.open(str(self._draft), "w", format="mp4")
            self._stream = self._file.add_stream("libx264", rate, options={"preset": "veryfast"})
            self._stream.width, self._stream.height = width, height
            self._stream.pix_fmt = "yuv420p"  # every video player can show this format
            self._stream.thread_count = 1  # the other CPUs have envs of their own
        self.add(first_frame)

    def add(self, frame: Any) -> None:
        pixels = _rgb(frame)
        with self._writing():
            self._file.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(pixels, "rgb24")))

    def finish(self, keep: bool) -> None:
        """Completes the video and gives it its name or, without `keep`, deletes it.

        Deleting also removes a video that an earlier attempt at the trial has left.
        """
        with self._writing():
            try:
                if keep:
                    self._file.mux(self._stream.encode(None))
                    self._file.close()
                    publish(self._draft, self._path)
                else:
                    self._path.unlink(missing_ok=True)
            finally:
                self.abandon()

    def abandon(self) -> None:
        with contextlib.suppress(OSError, self._av.FFmpegError):
            self._file.close()
        self._draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._av.FFmpegError) as error:
            raise ScoringError(f"cannot write {self._path}: {error}") from error


def _rgb(frame: Any) -> np.ndarray:
    """The frame as three channels of bytes. An odd height or width is padded, as yuv420p needs."""
    pixels = np.atleast_3d(np.asarray(frame))
    is_image = np.ndim(frame) in (2, 3) and pixels.size and pixels.shape[2] in (1, 3, 4)
    if not (is_image and pixels.dtype.kind in "iu" and 0 <= pixels.min() <= pixels.max() <= 255):
        found = f"{frame.dtype} of {frame.shape}" if isinstance(frame, np.ndarray) else type(frame)
        raise ScoringError(
            f"a video needs an image of bytes from render(), and got {found}. Make the env with "
            'render_mode="rgb_array"'
        )
    height, width, channels = pixels.shape
    if channels != 3:
        pixels = pixels[..., [0, 1, 2] if channels == 4 else [0, 0, 0]]
    if height % 2 or width % 2:
        pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
    return np.ascontiguousarray(pixels, np.uint8)
