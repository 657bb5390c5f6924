"""Small video files whose frames show their own index, through any lossy codec and resize."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".gif": "gif"}  # else H.264
SIDE = 4  # a frame is 4x4 black or white cells: the 16 bits of its index


def frame_of(index, height=64, width=96):
    """uint8 [H, W, 3]."""
    bits = (index >> np.arange(SIDE * SIDE) & 1).reshape(SIDE, SIDE).astype(np.uint8) * 255
    return bits[np.arange(height) * SIDE // height][:, np.arange(width) * SIDE // width, None].repeat(3, axis=2)


def index_of(pixels):
    """The index that a frame [3, H, W] shows."""
    rows, columns = ((2 * np.arange(SIDE) + 1) * length // (2 * SIDE) for length in pixels.shape[1:])
    bits = np.asarray(pixels)[1][rows][:, columns].ravel() > 127
    return int(bits @ (1 << np.arange(SIDE * SIDE)))


def write_clip(
    path,
    frames=20,
    height=64,
    width=96,
    fps=10,
    *,
    codec=None,
    times=None,
    rotation=0,
    mirror=False,
    options=None,
    muxer=None,
):
    """Writes `frames` frames, in the container that the suffix names, and returns the path. Sides must be even.

    `times` gives each frame's start in milliseconds, for a variable rate or a late start. A player turns the stored
    frames by `rotation` degrees counter-clockwise, then mirrors them.
    `options` go to the encoder, `muxer` to the container.
    """
    path, rate = Path(path), Fraction(fps).limit_denominator(1001)
    codec = codec or CODECS.get(path.suffix, "libx264")
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, options={"threads": "1", **(options or {})})
        stream.height, stream.width, stream.pix_fmt = height, width, "rgb8" if codec == "gif" else "yuv420p"
        tick = stream.codec_context.time_base = 1 / rate if times is None else Fraction(1, 1000)
        if rotation or mirror:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("writing a rotation needs PyAV 18")
            stream.set_display_rotation(rotation, hflip=mirror)
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(frame_of(index, height, width), format="rgb24")
            frame.pts, frame.time_base = index if times is None else times[index], tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
