"""Video files: containers, timing, rotation and damage."""

import bisect
import itertools
import random
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from rldata.errors import RowError
from rldata.media.clip import Clip
from rldata.media.refs import Frames, VideoRef
from rldata.media.video import VideoInfo, decode_video, probe_video, select_frames
from tests.clips import frame_of, index_of, write_clip

B_FRAMES = {"g": "12", "x264-params": "b-adapt=0:scenecut=0"}
OPEN_GOP = {"g": "12", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
FAST_START = {"movflags": "faststart"}
CLIPS = {
    "plain.mp4": {},
    "b-frames.mp4": {"options": B_FRAMES, "fps": 30000 / 1001},
    "open-gop.mp4": {"options": OPEN_GOP},
    "fragments.mp4": {"options": B_FRAMES, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "no-edit-list.mp4": {"options": B_FRAMES, "muxer": {"use_editlist": "0"}},
    "late.mp4": {"options": B_FRAMES, "times": range(5000, 11000, 100)},
    "late.mkv": {"options": B_FRAMES, "times": range(5000, 11000, 100)},
    "rounded.mkv": {"options": OPEN_GOP, "fps": 30000 / 1001},
    "vp9.webm": {"options": {"g": "12", "cpu-used": "8"}},
    "live.webm": {"codec": "libvpx", "options": {"g": "12"}, "muxer": {"live": "1"}},
    "plain.avi": {},
    "mjpeg.avi": {"codec": "mjpeg", "options": {"strict": "-1", "color_range": "pc"}},
    "b-frames.avi": {"options": {"bf": "2"}},
    "h264.avi": {"codec": "libx264", "options": B_FRAMES},
    "plain.gif": {},
}


def take(source, indices=None):
    ref = VideoRef(source if isinstance(source, bytes) else str(source))
    info = probe_video(ref)
    frames = Frames(info.fps, info.frame_count, tuple(indices or range(info.frame_count)))
    video = decode_video(ref, frames, lambda pixels: pixels)
    assert video.shape == (len(frames.frames_indices), 3, *info.size)
    return video


def shown(source, indices=None):
    return [index_of(frame) for frame in take(source, indices)]


@pytest.mark.parametrize("name", CLIPS)
def test_each_index_gives_its_frame(tmp_path, name):
    path = write_clip(tmp_path / name, 60, **CLIPS[name])
    assert probe_video(VideoRef(str(path))) == VideoInfo((64, 96), pytest.approx(CLIPS[name].get("fps", 10)), 60)
    assert shown(path) == list(range(60))
    for indices in [11, 11, 36], [1, 24, 47, 59], [23, 58]:
        assert shown(path.read_bytes(), indices) == indices


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "gif"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_very_short_clips(tmp_path, suffix, count):
    path = write_clip(tmp_path / f"a.{suffix}", count)
    assert probe_video(VideoRef(str(path))) == VideoInfo((64, 96), 10, count)
    assert shown(path) == list(range(count))


def test_frames_hidden_by_an_edit_list_do_not_count(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 40, times=range(-500, 3500, 100), options=B_FRAMES)
    assert shown(path) == list(range(5, 40))
    assert shown(path, [3, 30]) == [8, 35]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "gif"])
def test_a_variable_rate_gives_the_frame_on_screen(tmp_path, suffix):
    times = list(itertools.accumulate([40] * 15 + [900] + [20] * 10 + [200] * 8 + [100] * 5, initial=0))
    path = write_clip(tmp_path / f"a.{suffix}", 40, times=times, options={"g": "12"})
    info = probe_video(VideoRef(str(path)))
    assert (info.frame_count, info.fps) == (40, pytest.approx(40 / 3.9, rel=0.05))
    expected = [bisect.bisect(times, 1000 * index / info.fps + 1) - 1 for index in range(40)]
    assert shown(path) == expected
    assert shown(path, [9, 17, 39]) == [expected[9], expected[17], expected[39]]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_rotation(tmp_path, suffix, rotation, mirror):
    path = write_clip(tmp_path / f"a.{suffix}", 4, rotation=rotation, mirror=mirror)
    expected = np.rot90(frame_of(3), rotation // 90)[:, :: -1 if mirror else 1]
    assert np.array_equal(take(path, [3])[0].permute(1, 2, 0) > 127, expected > 127)


@pytest.mark.parametrize(("rotation", "size"), [(30, (64, 96)), (50, (96, 64))])
def test_an_oblique_rotation_goes_to_the_nearest_right_angle(tmp_path, rotation, size):
    assert take(write_clip(tmp_path / "a.mp4", 2, rotation=rotation)).shape[2:] == size


def test_gif_transparency_goes_onto_white(tmp_path):
    frames = [Image.new("RGBA", (5, 3)) for _ in range(2)]
    for x, frame in enumerate(frames):
        frame.putpixel((x, 0), (255, 0, 0, 255))
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=100, disposal=2)
    assert take(tmp_path / "a.gif")[1, :, 0, :3].T.tolist() == [[255, 255, 255], [255, 0, 0], [255, 255, 255]]


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "aac"), ("mkv", "aac"), ("avi", "pcm_s16le")])
def test_a_longer_sound_track_changes_nothing(tmp_path, suffix, codec):
    path = tmp_path / f"b.{suffix}"
    with av.open(str(write_clip(tmp_path / f"a.{suffix}"))) as silent, av.open(str(path), "w") as out:
        sound = out.add_stream(codec, rate=8000, layout="mono")
        video = out.add_stream_from_template(silent.streams.video[0])
        video.time_base = silent.streams.video[0].time_base
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.float32), "fltp", "mono")
        samples.sample_rate, samples.pts, samples.time_base = 8000, 0, Fraction(1, 8000)
        for packet in silent.demux():
            if packet.size:
                packet.stream = video
                out.mux(packet)
        out.mux(sound.encode(samples) + sound.encode())
    assert shown(path) == list(range(20))


def test_big_buck_bunny_equals_a_full_decode(shared):
    ref = VideoRef(str(shared / "data/video/bigbuckbunny.mp4"))
    info = probe_video(ref)
    frames = select_frames(ref, info)
    with av.open(ref.source) as container:
        every = list(container.decode(video=0))
    assert len(every) == info.frame_count
    expected = np.stack([every[index].to_ndarray(format="rgb24") for index in frames.frames_indices])
    assert np.array_equal(decode_video(ref, frames, lambda pixels: pixels).permute(0, 2, 3, 1), expected)


def test_only_what_is_needed_is_read(tmp_path, monkeypatch):
    path, times, decode = write_clip(tmp_path / "a.mp4", 300, options=B_FRAMES), [], Clip._decode
    monkeypatch.setattr(Clip, "_scan", lambda self: pytest.fail("scanned"))
    monkeypatch.setattr(Clip, "_decode", lambda *args: (times.append(pair[0]) or pair for pair in decode(*args)))
    probe_video(VideoRef(str(path)))
    assert not times
    assert shown(path, [0, 100, 105, 299]) == [0, 100, 105, 299]
    assert len(times) == len(set(times)) < 30


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.webm", "a.avi", "a.gif"])
def test_a_cut_file_is_refused(tmp_path, name):
    data = write_clip(tmp_path / name, 60, muxer=FAST_START if name == "fast.mp4" else None).read_bytes()
    for tenths in range(7):
        (tmp_path / name).write_bytes(data[: len(data) * tenths // 10])
        with pytest.raises(RowError, match=name):
            probe_video(VideoRef(str(tmp_path / name)))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "gif"])
def test_any_bytes_give_the_planned_shape_or_a_row_error(tmp_path, suffix, capfd):
    rng, clean, refused = random.Random(0), write_clip(tmp_path / f"a.{suffix}", 12).read_bytes(), 0
    for _ in range(40):
        data = bytearray(clean)
        for _ in range(rng.choice([1, 30])):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            take(bytes(data), [0, 11])
        except RowError:
            refused += 1
    assert refused and not capfd.readouterr().err


def test_a_hole_in_the_frames_is_refused(tmp_path):
    data = write_clip(tmp_path / "a.mp4", 60).read_bytes()
    middle = data.index(b"moov") - 400
    with pytest.raises(RowError, match="damaged"):
        take(data[:middle] + bytes(200) + data[middle + 200 :])


def test_sound_alone_is_refused(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as out:
        sound = out.add_stream("aac", rate=8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 4000), np.float32), "fltp", "mono")
        samples.sample_rate = 8000
        out.mux(sound.encode(samples) + sound.encode())
    with pytest.raises(RowError, match=r"a\.mp4 has no video stream"):
        take(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ffconcat", "ffconcat version 1.0\nfile other.ts\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_cannot_reach_other_files(tmp_path, name, text):
    write_clip(tmp_path / "other.ts")
    (tmp_path / name).write_text(text)
    with av.open(str(tmp_path / name)) as container:  # FFmpeg on its own follows it
        assert len(list(container.decode(video=0))) == 20
    with pytest.raises(RowError, match="not a video file"):
        take(tmp_path / name)


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_huge_frames_are_refused_from_the_header(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("rldata.media.clip.MAX_FRAME_PIXELS", 6000)
    with pytest.raises(RowError, match="96x64, over the limit of 6,000"):
        probe_video(VideoRef(str(write_clip(tmp_path / f"a.{suffix}", 2))))


def test_ffmpeg_does_not_open_huge_frames_itself(tmp_path):
    data = write_clip(tmp_path / "a.gif", 2).read_bytes()
    with pytest.raises(RowError, match="67,108,864 pixels"):
        probe_video(VideoRef(data[:6] + (10_000).to_bytes(2, "little") * 2 + data[10:]))
