"""Which frames are taken, and lists of frames."""

import random

import pytest
import torch
from PIL import Image
from qwen_vl_utils import vision_process as qwen

from rldata.errors import RowError
from rldata.media.pixels import resize
from rldata.media.refs import Frames, ImageRef, VideoRef
from rldata.media.video import VideoInfo, decode_video, probe_video, select_frames
from tests.clips import frame_of, index_of, write_clip


def chosen(count, rate=10, settings=None, **options):
    return select_frames(VideoRef(b"", **options), VideoInfo((8, 8), rate, count), **settings or {})


def frame_list(count, **options):
    return VideoRef(tuple(ImageRef(Image.fromarray(frame_of(index))) for index in range(count)), **options)


def test_the_rules_are_those_of_qwen_vl_utils():
    rng, compared = random.Random(0), 0
    for _ in range(2000):
        count, rate = rng.randint(2, rng.choice([20, 50_000])), rng.choice([1, 12.5, 30000 / 1001, 60])
        options = rng.choice([{}, {"fps": rng.uniform(0.1, 8)}, {"nframes": rng.randint(2, 40)}])
        extra = {"min_frames": rng.randint(1, 20), "max_frames": rng.randint(2, 900)}
        extra |= {key: rng.uniform(-0.1, 1.1) * count / rate for key in ("video_start", "video_end")}
        options |= {key: value for key, value in extra.items() if rng.random() < 0.3}
        try:
            first, last, total = qwen.calculate_video_frame_range(options, count, rate)
            indices = torch.linspace(first, last, qwen.smart_nframes(options, total, rate)).round().long().tolist()
        except ValueError:
            continue
        frames = chosen(count, rate, **options)
        assert frames.frames_indices == tuple(indices)
        assert total - frames.total_num_frames in ((0, 1) if "video_end" in options else (0,))  # it counts both ends
        compared += 1
    assert compared > 1000


def test_time_follows_the_frames_taken():
    assert 2 / chosen(1800, 30, {"max_frames": 16}).sampled_fps == 7.5
    assert 2 / chosen(1800, 30, video_start=30, nframes=8).sampled_fps == 7.5
    assert 2 / chosen(100, 10, video_start=1, video_end=3).sampled_fps == 1.0


def test_an_items_options_override_the_settings():
    settings = {"fps": 1, "max_frames": 8}
    cases = [({}, 6), ({"fps": 5}, 8), ({"fps": 5, "max_frames": 20}, 20), ({"nframes": 12}, 12)]
    for options, count in cases:
        assert len(chosen(60, 10, settings, **options).frames_indices) == count


def test_short_clips():
    assert chosen(1) == Frames(10, 1, (0, 0))
    assert chosen(3).frames_indices == (0, 2)
    assert chosen(4, nframes=16).frames_indices == (0, 1, 2, 3)
    assert chosen(9, nframes=1).frames_indices == (0, 8)
    assert chosen(50, video_start=2, video_end=2.05) == Frames(10, 1, (20, 20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video_start": 1e5}, "lasts 10000 s"),
        ({"video_start": 3, "video_end": 1}, "no frame between"),
        ({"nframes": 10**9}, "over the limit of 8,192"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RowError, match=message):
        chosen(100_000, **options)


@pytest.mark.parametrize("count", [1, 4, 5])
@pytest.mark.parametrize("options", [{}, {"sample_fps": 0.5}])
def test_a_list_keeps_every_frame_as_qwen_vl_utils_does(count, options):
    ref = frame_list(count, **options)
    frames = select_frames(ref, probe_video(ref), fps=0.1)
    item = {"video": [frame.source for frame in ref.source], "resized_height": 56, "resized_width": 56, **options}
    (video, metadata), rate = qwen.fetch_video(item, return_video_sample_fps=True, return_video_metadata=True)
    assert (frames.metadata(), frames.sampled_fps) == (metadata, rate)
    assert list(map(index_of, decode_video(ref, frames, lambda pixels: pixels))) == list(map(index_of, video))


@pytest.mark.parametrize(
    ("options", "expected", "seconds"),
    [
        ({"max_frames": 5}, [0, 3, 6, 9], 2.5),
        ({"nframes": 2, "fps": 1}, [0, 9], 10),
        ({"video_start": 1, "video_end": 2}, [2, 3, 4, 4], 1),
    ],
)
def test_a_list_can_be_capped_and_trimmed(options, expected, seconds):
    ref = frame_list(10, **options)
    frames = select_frames(ref, probe_video(ref))
    assert list(map(index_of, decode_video(ref, frames, lambda pixels: pixels))) == expected
    assert 2 / frames.sampled_fps == seconds


def test_frames_of_other_shapes_are_scaled_into_the_first():
    ref = VideoRef(tuple(ImageRef(Image.new("RGB", size)) for size in [(8, 4), (16, 8), (2, 2)]))
    video = decode_video(ref, select_frames(ref, probe_video(ref)), lambda pixels: pixels)
    assert video.shape == (4, 3, 4, 8) and not video[:2].any()
    assert video[2, 0].tolist() == [[0] * 4 + [255] * 4] * 4


def test_a_bad_list_is_found_by_the_probe():
    source = (*frame_list(1).source, ImageRef(b"junk"))
    with pytest.raises(RowError):
        probe_video(VideoRef(source))


def test_fit_shapes_the_result_and_keeps_its_own_errors(tmp_path):
    ref = VideoRef(str(write_clip(tmp_path / "a.mp4", 20)))
    frames = select_frames(ref, probe_video(ref))
    video = decode_video(ref, frames, lambda pixels: resize(pixels, (28, 56)))
    assert video.shape == (4, 3, 28, 56) and list(map(index_of, video)) == [0, 6, 13, 19]
    with pytest.raises(ZeroDivisionError):
        decode_video(ref, frames, lambda pixels: 1 / 0)
    with pytest.raises(RowError, match="over the limit of 4 GiB"):
        decode_video(ref, frames, lambda pixels: pixels[:, :1, :1].expand(3, 10**5, 10**5))
