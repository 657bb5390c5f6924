"""One video file through PyAV: its size and timing without decoding, and the frames on screen at given times."""

from __future__ import annotations

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from typing import BinaryIO

import av
import av.logging
import numpy as np
import torch
from PIL import Image

from rldata.errors import RowError
from rldata.media.files import blaming, name_of, open_file
from rldata.media.image import Turn, to_rgb
from rldata.media.limits import MAX_FRAME_PIXELS, check_pixels
from rldata.media.pixels import from_pil
from rldata.media.refs import FileSource, Size

# Containers that hold their own data. A playlist or a concat script would make FFmpeg open other files and hosts.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,asf", "protocol_whitelist": "none"}
# One thread, because the loader's workers already fill the cores.
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"}
ROUNDING = 0.001  # seconds; Matroska rounds times to this
TURNS = {  # by the display matrix's a, b, c, d
    (-1, 0, 0, 1): Turn.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Turn.ROTATE_180,
    (1, 0, 0, -1): Turn.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Turn.TRANSPOSE,
    (0, 1, -1, 0): Turn.ROTATE_270,
    (0, -1, -1, 0): Turn.TRANSVERSE,
    (0, -1, 1, 0): Turn.ROTATE_90,
}


@contextmanager
def open_clip(source: FileSource) -> Iterator[Clip]:
    name = name_of(source, "video")
    with blaming(name, "video"), open_file(source, name) as file, closing(Clip(file, name)) as clip:
        yield clip


class Clip:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file, self.name = file, name
        self.file_size = file.seek(0, io.SEEK_END)
        self._open()
        self.stored_size = self.stream.height, self.stream.width
        check_pixels(name, self.stored_size, MAX_FRAME_PIXELS)
        if 0 in self.stored_size:
            raise ValueError("it has no frame size")
        self.rotation = self._rotation()
        self.size: Size = self.stored_size[::-1] if (self.rotation or 0) % 180 == 90 else self.stored_size

    def _open(self) -> None:
        self.file.seek(0)
        try:
            self.container = av.open(
                self.file, "r", options=DECODER_OPTIONS, container_options=CONTAINER_OPTIONS, metadata_errors="replace"
            )
        except av.FFmpegError as error:
            cause = f"{self.name} is damaged, or is not a video file such as mp4, avi, webm, mkv or gif"
            raise RowError(cause, "Replace or convert it", "damaged video") from error
        streams = [s for s in self.container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise RowError(f"{self.name} has no video stream", "Replace it", "no video stream")
        self.stream = streams[0]
        if self.stream.codec_context is None:
            raise RowError(f"PyAV has no decoder for {self.name}", "Convert it to H.264", "unknown codec")
        self.stream.codec_context.options = dict(DECODER_OPTIONS)
        self.tick = self.stream.time_base or Fraction(1)

    def close(self) -> None:
        self.container.close()

    def _rotation(self) -> int | None:
        # PyAV gives the display matrix only on decoded frames, and in this summary, which goes through FFmpeg's log.
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            summary = self.container.dumps_format()
        finally:
            av.logging.set_level(level)
        own = summary.partition(f"\n  Stream #0:{self.stream.index}")[2].partition("\n  Stream #")[0]
        found = re.search(r"Side data:.*?rotation of (-?[\d.]+) degrees", own, re.DOTALL)
        return round(float(found[1]) / 90) * 90 if found else None

    def timing(self) -> tuple[int, float]:
        """The number of frames and their average rate."""
        stream, entries = self.stream, self.stream.index_entries
        rate = stream.average_rate
        if len(entries) and entries[-1].pos + entries[-1].size > self.file_size:
            raise ValueError("the file is cut short")
        # A header's count includes frames that an edit list hides, so it must agree with the duration.
        if (
            rate
            and 0 < stream.frames == len(entries)
            and abs((stream.duration or 0) * self.tick * rate - stream.frames) < 0.5
        ):
            return stream.frames, float(rate)
        count, seconds = self._scan()
        return count, float(rate if rate and abs(count / rate - seconds) <= 2 * ROUNDING else count / seconds)

    def _scan(self) -> tuple[int, Fraction]:
        """The frames and seconds of the video, from its packets."""
        count, first, last, reach = 0, math.inf, (-math.inf, 0), 0.0
        for packet in self.container.demux():
            if packet.pts is None or packet.is_discard:
                continue
            reach = max(reach, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == self.stream.index:
                count, first, last = count + 1, min(first, packet.pts), max(last, (packet.pts, packet.duration or 0))
        if not count:
            raise ValueError("it has no frames")
        span = Fraction(last[0] - first)
        seconds = (span + (last[1] or span / max(count - 1, 1) or 1)) * self.tick
        is_avi = self.container.format.name == "avi"  # FFmpeg scales its duration to the bytes that are left
        declared = self.stream.frames * self.tick if is_avi else (self.container.duration or 0) / av.time_base
        if reach < declared - max(0.25, 1.5 * seconds / count):
            raise ValueError(f"the file is cut short: it holds {reach:.1f} of {float(declared):.1f} seconds")
        return count, seconds

    def frames(self, indices: Sequence[int], fps: float) -> Iterator[torch.Tensor]:
        """For each of the ascending `indices`, the frame on screen at index / fps: upright uint8 [3, H, W]."""
        start = self.stream.start_time or 0
        times = [start + math.floor((index / fps + min(ROUNDING, 0.25 / fps)) / self.tick) for index in indices]
        # Times behind one keyframe share a pass, so no frame is decoded twice.
        keys = [next(self._packets_for(time)).pts for time in times]
        for _, group in itertools.groupby(zip(keys, times, strict=True), key=lambda pair: pair[0]):
            wanted = [time for _, time in group]
            decoded = (frame for packet in self._packets_for(wanted[0]) for frame in self.stream.decode(packet))
            shown, ahead = None, next(decoded, None)
            for time in wanted:
                while ahead is not None and (shown is None or ahead.pts <= time):
                    shown, ahead = ahead, next(decoded, None)
                    if shown.is_corrupt:
                        raise ValueError("a frame does not decode")
                if shown is None:
                    raise ValueError("a frame does not decode")
                yield self._pixels(shown)

    def _packets_for(self, time: int) -> Iterator[av.Packet]:
        """The packets from a keyframe at or before `time`. A seek can land late, so it is checked, and tried earlier."""
        back = 0
        while time - back > (self.stream.start_time or 0):
            self.container.seek(time - back, stream=self.stream)
            packets = self.container.demux(self.stream)
            key = next((packet for packet in packets if packet.is_keyframe), None)
            if key is not None and key.pts is not None and key.pts <= time:
                return itertools.chain([key], packets)
            back = 2 * back + math.ceil(0.5 / self.tick)
        self.close()
        self._open()
        return self.container.demux(self.stream)

    def _pixels(self, frame: av.VideoFrame) -> torch.Tensor:
        height, width = self.stored_size  # a stream may change its size on the way
        has_alpha = any(component.is_alpha for component in frame.format.components)
        array = frame.to_ndarray(width=width, height=height, format="rgba" if has_alpha else "rgb24", threads=1)
        turn = None
        if self.rotation is not None and (matrix := frame.side_data.get("DISPLAYMATRIX")):
            corner = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
            turn = TURNS.get(tuple(np.round(corner / np.abs(corner).max())))
        if turn is None and not has_alpha:
            return torch.from_numpy(np.ascontiguousarray(array)).permute(2, 0, 1)
        image = to_rgb(Image.fromarray(array))
        return from_pil(image if turn is None else image.transpose(turn))
