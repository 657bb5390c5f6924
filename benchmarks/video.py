"""Sampling 16 frames from a ten-minute clip, beside decoding all of it.

python -m benchmarks.video [CLIP]

Without CLIP, it first writes ten minutes of 320x240 H.264 at 30 fps, with x264's usual 250 frames between keyframes.
Times are CPU seconds on one thread. The full decode converts no frame to RGB, which favours it.
"""

import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch

from rldata.media.refs import VideoRef
from rldata.media.video import decode_video, probe_video, select_frames

SECONDS, FPS, HEIGHT, WIDTH, INTERVAL, TAKEN = 600, 30, 240, 320, 250, 16


def write_pan(path: Path) -> None:
    """A camera that pans over coloured blocks. One keyframe interval is encoded, and its packets are repeated."""
    blocks = np.random.default_rng(0).integers(16, 236, (HEIGHT * 3 // 48, WIDTH // 32), np.uint8)
    planes = blocks.repeat(24, axis=0).repeat(32, axis=1)
    pictures = (av.VideoFrame.from_ndarray(np.roll(planes, 2 * x, axis=1), format="yuv420p") for x in range(INTERVAL))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"sc_threshold": "0"}, height=HEIGHT, width=WIDTH)
        packets = [packet for picture in [*pictures, None] for packet in stream.encode(picture)]
        for start in range(0, SECONDS * FPS, INTERVAL):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                copy.pts, copy.dts, copy.duration = packet.pts + start, packet.dts + start, 1
                container.mux(copy)


def compare(path: Path) -> None:
    start = time.process_time()
    ref = VideoRef(str(path.resolve()), nframes=TAKEN)
    info = probe_video(ref)
    probing = time.process_time() - start
    frames = select_frames(ref, info)
    video = decode_video(ref, frames, lambda pixels: pixels)
    sampling = time.process_time() - start

    start = time.process_time()
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        kept = [frame for index, frame in enumerate(container.decode(video=0)) if index in frames.frames_indices]
    decoding = time.process_time() - start

    same = np.array_equal(video.permute(0, 2, 3, 1), [frame.to_ndarray(format="rgb24") for frame in kept])
    print(f"{info.frame_count} frames of {info.size[1]}x{info.size[0]}; the same pixels both ways: {same}")
    print(f"decode all:  {decoding:.2f} s")
    print(f"sample {TAKEN}:   {sampling:.2f} s, of which {probing * 1000:.0f} ms to probe")
    print(f"ratio:       {decoding / sampling:.1f}x (target 5x)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        compare(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_pan(Path(folder, "pan.mp4"))
            compare(Path(folder, "pan.mp4"))
