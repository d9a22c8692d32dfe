"""Video decoding, per-frame prediction and MP4 encoding."""

import heapq
import math
import struct
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fineseg.errors import UserError, format_count
from fineseg.inference.predictor import Predictor
from fineseg.inference.writers import OutputTarget, PredictFilesResult, list_target_files
from fineseg.io.decoding import check_image_size
from fineseg.io.image import DecodedImage
from fineseg.utils.concurrency import map_in_threads
from fineseg.utils.progress import track_progress

HEADER_BYTES = 282  # the maximum header length, of an Ogg page

# These formats store no total length, so their last frames are decoded to detect truncation.
STREAM_FORMATS = ("mpegts", "mpeg", "mpegvideo", "h264", "hevc")
MAX_TAIL_PACKETS = 600  # packets from the last key frame

AUDIO_SAMPLE_RATE = 48000

DEFAULT_FRAME_RATE = 25
# Bilinear, accurate rounding, full chroma interpolation. The default darkens pixels by 1 or 2.
ACCURATE_SWSCALE_FLAGS = 0x2 | 0x2000 | 0x40000

# Without B-frames, decode order is presentation order, and each frame keeps its exact duration.
X264_OPTIONS = {"crf": "18", "preset": "veryfast", "bf": "0"}
MIN_TIME_BASE = Fraction(1, 1_000_000)  # MP4 stores a frame's duration in 32 bits
COLORSPACE_RGB, COLORSPACE_BT709 = 0, 1  # FFmpeg's AVColorSpace values
LIMITED_RANGE, FULL_RANGE = 1, 2


def is_truncated(path: Path, format: str) -> bool:
    """Return True if the last block of the container extends beyond the end of the file.

    `format` is FFmpeg's container name. A format without length-prefixed blocks returns False.

    PyAV cannot detect every truncation, since FFmpeg silently discards a partial block or header.
    Duration and frame count are unreliable in most containers: audio may outlast the video, an edit
    list hides frames, and the frame rate may vary.
    """
    size, position = path.stat().st_size, 0
    with path.open("rb") as file:
        if format == "mpegts":
            file.seek(max(0, size - 1024))
            return not _ends_with_complete_packets(file.read())
        while format in BLOCK_LENGTH_PARSERS and position < size:
            file.seek(position)
            length = BLOCK_LENGTH_PARSERS[format](
                file.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0")
            )
            if not length:  # not a block, such as a camera's proprietary trailer
                break
            position += length
    return position > size


def _get_mp4_box_length(header: bytes) -> int:
    length, name, long_length = struct.unpack_from(">I4sQ", header)
    box_types = b"ftyp moov mdat moof mfra free skip wide uuid sidx styp meta".split()
    return (long_length if length == 1 else length) if name in box_types else 0


def _get_matroska_element_length(header: bytes) -> int:
    """The ID and the length are variable-length integers, whose leading zeros give the width."""
    id_width = 9 - header[0].bit_length()
    if id_width != 4 and header[0] not in b"\xa0\xa3\xa7\xab\xbf\xe7\xec":  # cluster children
        return 0
    width = min(8, 9 - header[id_width].bit_length())
    # Live recordings write an unknown length. The children of such an element are parsed next.
    unknown_length = 2 ** (7 * width) - 1
    length = int.from_bytes(header[id_width : id_width + width], "big") & unknown_length
    return id_width + width + (0 if length == unknown_length else length)


def _get_avi_chunk_length(header: bytes) -> int:
    name, length = struct.unpack_from("<4sI", header)
    return 8 + length if name == b"RIFF" and 0 < length < 2**32 - 1 else 0


def _get_asf_object_length(header: bytes) -> int:
    name, length = struct.unpack_from("<4s12xQ", header)
    return length if name in (b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75") else 0  # header and data


def _get_flv_tag_length(header: bytes) -> int:
    if header.startswith(b"FLV"):
        return 13
    return 15 + int.from_bytes(header[1:4], "big") if header[0] in (8, 9, 18) else 0


def _get_ogg_page_length(header: bytes) -> int:
    end = 27 + header[26]
    return end + sum(header[27:end]) if header.startswith(b"OggS") else 0


BLOCK_LENGTH_PARSERS = {
    "mov": _get_mp4_box_length,
    "matroska": _get_matroska_element_length,
    "avi": _get_avi_chunk_length,
    "asf": _get_asf_object_length,
    "flv": _get_flv_tag_length,
    "ogg": _get_ogg_page_length,
}


def probe_video(path: Path) -> tuple[int, bool]:
    """Return the approximate frame count, and True if the file is not truncated."""
    container, stream = open_video(path)
    frame_count, has_missing_data = 0, False
    tail: list[Any] = []
    with container:
        format = container.format.name.partition(",")[0]
        try:
            for packet in container.demux():
                if packet.size:
                    # In MPEG-PS, the parsers flush buffered packets after the truncated one.
                    has_missing_data = packet.is_corrupt or (has_missing_data and format == "mpeg")
                if packet.size and packet.stream.index == stream.index:
                    frame_count += not packet.is_discard
                    if packet.is_keyframe or len(tail) == MAX_TAIL_PACKETS:
                        tail.clear()
                    if format in STREAM_FORMATS and (tail or packet.is_keyframe):
                        tail.append(packet)
        except av.FFmpegError:
            has_missing_data = True
        if format == "mxf":  # its time base is one frame, so `duration` is the frame count
            has_missing_data |= frame_count < (stream.duration or 0)
        return frame_count, not (
            has_missing_data or is_truncated(path, format) or _has_corrupt_tail(stream, tail)
        )


class AudioPacketQueue:
    """The packets of all decodable audio tracks, in timestamp order."""

    def __init__(self, source: Path, output: Any, open_files: ExitStack) -> None:
        def open_container() -> Any:
            return open_files.enter_context(open_video(source)[0])

        tracks = []
        for audio_stream in open_container().streams.audio:
            if audio_stream.codec_context and audio_stream.codec_context.sample_rate:
                track = open_container().streams[audio_stream.index]  # a separate demuxer per track
                if track.codec_context.name == "aac":
                    tracks.append(_remux_audio(track, output.add_stream_from_template(track)))
                else:
                    layout = "mono" if track.codec_context.channels == 1 else "stereo"
                    stream = output.add_stream("aac", AUDIO_SAMPLE_RATE, layout=layout)
                    tracks.append(_transcode_audio(track, stream))
        self.packets = heapq.merge(*tracks, key=_get_packet_time)
        self.next_packet = next(self.packets, None)

    def pop_until(self, time: Fraction | float) -> Iterator[Any]:
        while self.next_packet is not None and _get_packet_time(self.next_packet) <= time:
            yield self.next_packet
            self.next_packet = next(self.packets, None)


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    rgb: np.ndarray
    start: Fraction  # in seconds
    duration: Fraction


def open_video(path: Path) -> tuple[Any, Any]:
    """Return the container and its main video stream."""
    try:
        # Use an absolute path, since FFmpeg parses a name with a colon as a URL.
        container = av.open(str(path.resolve()))
    except av.FFmpegError as error:
        raise _build_unreadable_error(path) from error
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        container.close()
        raise _build_unreadable_error(path)
    return container, stream


def read_packets(stream: Any) -> Iterator[Any]:
    """Yield packets until the first demuxing error, which `probe_video` reports."""
    with suppress(av.InvalidDataError, av.EOFError):
        yield from stream.container.demux(stream)


class TimestampTracker:
    """Computes the start times of a stream's frames or packets, in seconds from the file start.

    An item starts at the end of the previous one if it has no timestamp, as in a raw stream, or if
    its timestamp does not increase, as in concatenated recordings.
    """

    def __init__(self, container: Any, stream: Any) -> None:
        self.origin = Fraction(max(0, container.start_time or 0), av.time_base)
        self.time_base = to_fraction(stream.time_base)
        self.previous_start: Fraction | None = None
        self.end = Fraction(0)

    def compute_start_time(self, timestamp: int | None, duration: Fraction) -> Fraction:
        start = self.end if timestamp is None else timestamp * self.time_base - self.origin
        if self.previous_start is not None and start <= self.previous_start:
            self.origin -= self.end - start
            start = self.end
        self.previous_start, self.end = start, start + duration
        return start


def to_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


class VideoReader:
    def __init__(self, path: Path) -> None:
        self.path, self.is_corrupt = path, False
        self.container, self.stream = open_video(path)
        self.frame_rate = to_fraction(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
        self._decoded = self._decode()
        try:
            self.first_frame = next(self._decoded)
        except StopIteration:
            self.close()
            raise _build_unreadable_error(path) from None
        check_image_size(self.first_frame.width, self.first_frame.height, path)
        # Phones store frames in sensor orientation, with a display matrix to rotate or flip them.
        matrix = self.first_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)
        y_direction, x_direction = (b, c) if self._is_transposed else (d, a)
        self._flip_slices = np.s_[:: -1 if y_direction < 0 else 1, :: -1 if x_direction < 0 else 1]

    @property
    def pixel_aspect(self) -> Fraction:
        """The sample aspect ratio (width / height) after rotation."""
        stored = to_fraction(self.stream.sample_aspect_ratio or 1)
        return 1 / stored if self._is_transposed else stored

    def read_frames(self) -> Iterator[Frame]:
        """Yield the frames at the first frame's size, even if the stream changes resolution."""
        timestamps, converter = TimestampTracker(self.container, self.stream), VideoReformatter()
        size = self.first_frame.width, self.first_frame.height
        for index, frame in enumerate(chain([self.first_frame], self._decoded)):
            rgb = converter.reformat(frame, *size, "rgb24", interpolation=ACCURATE_SWSCALE_FLAGS)
            stored = rgb.to_ndarray()
            oriented = (stored.swapaxes(0, 1) if self._is_transposed else stored)[self._flip_slices]
            duration = max(0, frame.duration or 0) * timestamps.time_base or 1 / self.frame_rate
            # AVI stores no presentation timestamps.
            timestamp = frame.dts if self.container.format.name == "avi" else frame.pts
            start = timestamps.compute_start_time(timestamp, duration)
            yield Frame(index, np.ascontiguousarray(oriented), start, duration)

    def _decode(self) -> Generator[Any]:
        has_decoded_frame = False
        for packet in read_packets(self.stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                self.is_corrupt |= has_decoded_frame  # a recording may start between two key frames
                continue
            has_decoded_frame |= bool(frames)
            yield from frames

    def close(self) -> None:
        self._decoded.close()
        self.container.close()


@contextmanager
def open_video_writer(path: Path, reader: VideoReader) -> Iterator[VideoWriter]:
    """Open an MP4 writer. The file is complete only if the `with` block does not raise."""
    container = av.open(str(path), "w", "mp4", {"movflags": "+faststart"})
    try:
        with ExitStack() as open_files:
            writer = VideoWriter(container, reader, open_files)
            yield writer
            writer.flush()
            container.close()
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # PyAV's subclass has a read-only `filename`
            raise OSError(error.errno, error.strerror) from error
        raise
    finally:
        with suppress(av.FFmpegError):  # would mask the original error
            container.close()


class VideoWriter:
    def __init__(self, container: Any, reader: VideoReader, open_files: ExitStack) -> None:
        self.container, self.reader, self.open_files = container, reader, open_files
        self.stream: Any = None  # created on the first write, which gives the size
        self.time_base = max(MIN_TIME_BASE, to_fraction(reader.stream.time_base))
        self.converter = VideoReformatter()
        self.durations: dict[int, int] = {}  # of the frames buffered in the encoder, by pts

    def write(self, image: np.ndarray, frame: Frame) -> None:
        height, width = image.shape[:2]
        if height % 2 or width % 2:  # browsers require yuv420p, which needs even sizes
            image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self.stream is None:
            self._add_streams(*image.shape[:2])
        rgb = av.VideoFrame.from_numpy_buffer(image, "rgb24")
        rgb.colorspace = self.stream.codec_context.colorspace  # inherited by the conversion
        converted = self.converter.reformat(
            rgb,
            format="yuv420p",
            src_color_range=FULL_RANGE,
            dst_color_range=LIMITED_RANGE,
            interpolation=ACCURATE_SWSCALE_FLAGS,
        )
        converted.pts, converted.time_base = round(frame.start / self.time_base), self.time_base
        self.durations[converted.pts] = max(1, round(frame.duration / self.time_base))
        self._mux(self.stream.encode(converted))

    def flush(self) -> None:
        self._mux(self.stream.encode())
        self._mux_audio(math.inf)

    def _add_streams(self, height: int, width: int) -> None:
        self.stream = self.container.add_stream("libx264", self.reader.frame_rate, X264_OPTIONS)
        codec, first = self.stream.codec_context, self.reader.first_frame
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.time_base = self.stream.time_base = self.time_base
        codec.sample_aspect_ratio = self.reader.pixel_aspect
        # Copy the source's color tags, even if unset, so that players render both videos alike.
        is_rgb = (
            first.colorspace == COLORSPACE_RGB or first.format.is_rgb or first.format.has_palette
        )
        codec.colorspace = COLORSPACE_BT709 if is_rgb else first.colorspace
        codec.color_primaries, codec.color_trc = first.color_primaries, first.color_trc
        codec.color_range = LIMITED_RANGE
        self.audio_queue = AudioPacketQueue(self.reader.path, self.container, self.open_files)

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self.durations.pop(packet.pts, 0)
            self._mux_audio(packet.pts * self.time_base)
            self.container.mux(packet)

    def _mux_audio(self, end_time: Fraction | float) -> None:
        for packet in self.audio_queue.pop_until(end_time):
            self.container.mux(packet)


def predict_video(
    predictor: Predictor,
    source: Path,
    targets: Sequence[OutputTarget],
    worker_count: int,
    result: PredictFilesResult,
) -> None:
    """Write an MP4 for each opaque target, and a directory of frames for each other target."""
    frame_targets = [target for target in targets if not target.output.is_opaque_image]
    with _translate_ffmpeg_errors(source), ExitStack() as stack:
        estimated_frame_count, is_complete = probe_video(source)
        reader = stack.enter_context(closing(VideoReader(source)))
        video_paths = {
            target: stack.enter_context(target.open_output())
            for target in targets
            if target not in frame_targets
        }
        frame_count, changed = _predict_frames(
            predictor, reader, estimated_frame_count, video_paths, frame_targets, worker_count
        )
        for target in frame_targets:
            _remove_stale_frames(target, frame_count)
        if not is_complete or reader.is_corrupt:
            for video, temporary_path in video_paths.items():
                # Save without a cache key, so that each run reports the error again.
                with replace(video, cache_key="").open_output() as output_path:
                    temporary_path.replace(output_path)
            result.written.extend(target.path for target in changed)
            raise UserError(
                f"{source} is {'corrupt' if is_complete else 'truncated'}. Saved "
                f"{format_count(frame_count, 'readable frame')} to {targets[0].path}. "
                "Copy it again."
            )
    for target in targets:
        (result.written if target in changed else result.skipped).append(target.path)


def _ends_with_complete_packets(tail: bytes) -> bool:
    """MPEG-TS packets start with the sync byte "G", and are 188, 192 or 204 bytes long."""
    layouts = (188, 188), (188, 192), (204, 204)  # (last sync byte to end, packet stride)
    return any(tail[-offset::-stride].startswith(b"GGG") for offset, stride in layouts)


def _has_corrupt_tail(stream: Any, tail: list[Any]) -> bool:
    # Frames presented before the key frame may reference packets that are not in `tail`.
    decodable = [
        packet for packet in tail if None in (packet.pts, tail[0].pts) or packet.pts >= tail[0].pts
    ]
    try:
        return any(
            frame.is_corrupt for packet in [*decodable, None] for frame in stream.decode(packet)
        )
    except av.FFmpegError:
        return True


def _get_packet_time(packet: Any) -> Fraction:
    return packet.pts * to_fraction(packet.time_base)


def _remux_audio(track: Any, stream: Any) -> Iterator[Any]:
    timestamps = TimestampTracker(track.container, track)
    for packet in read_packets(track):
        if packet.size and not packet.is_corrupt:
            start = timestamps.compute_start_time(
                packet.pts, (packet.duration or 1) * timestamps.time_base
            )
            packet.pts = packet.dts = round(start / timestamps.time_base)
            packet.stream = stream
            yield packet


def _transcode_audio(track: Any, stream: Any) -> Iterator[Any]:
    timestamps, layout = TimestampTracker(track.container, track), stream.codec_context.layout
    # One resampler per input format, since a broadcast may switch between stereo and surround.
    get_resampler = cache(
        lambda *audio_format: av.AudioResampler("fltp", layout, AUDIO_SAMPLE_RATE)
    )
    for packet in read_packets(track):
        with suppress(av.InvalidDataError):
            for frame in packet.decode():
                start = timestamps.compute_start_time(
                    frame.pts, Fraction(frame.samples, frame.sample_rate)
                )
                frame.time_base = Fraction(1, frame.sample_rate)
                frame.pts = round(start * frame.sample_rate)
                audio_format = frame.format.name, frame.layout.name, frame.sample_rate
                for resampled in get_resampler(*audio_format).resample(frame):
                    yield from stream.encode(resampled)
    yield from stream.encode()


def _build_unreadable_error(path: Path) -> UserError:
    return UserError(
        f"{path} has no decodable frame. It is truncated, corrupt or not a video: "
        "copy it again, or save it as an H.264 MP4."
    )


@contextmanager
def _translate_ffmpeg_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise UserError(
            f"{source} cannot be converted ({error.strerror}). Save it as an H.264 MP4."
        ) from error


def _predict_frames(
    predictor: Predictor,
    reader: VideoReader,
    estimated_frame_count: int,
    video_paths: Mapping[OutputTarget, Path],
    frame_targets: Sequence[OutputTarget],
    worker_count: int,
) -> tuple[int, set[OutputTarget]]:
    """Return the frame count, and the targets that were not up to date."""
    frame_count, changed = 0, set(video_paths)

    def predict(frame: Frame) -> tuple[Frame, list[np.ndarray]]:
        pending = [
            target
            for target in frame_targets
            if not target.get_frame_target(frame.index).is_up_to_date()
        ]
        if not pending and not video_paths:
            return frame, []
        changed.update(pending)
        prediction = predictor.predict(DecodedImage(frame.rgb), confidence=False)
        for target in pending:
            target.get_frame_target(frame.index).save(prediction)
        return frame, [video.output.render_image(prediction) for video in video_paths]

    with ExitStack() as stack:
        writers = [
            stack.enter_context(open_video_writer(path, reader)) for path in video_paths.values()
        ]
        results = map_in_threads(predict, reader.read_frames(), worker_count)
        stack.callback(results.close)  # type: ignore[attr-defined]
        for frame, images in track_progress(
            results, reader.path.name, estimated_frame_count, "frame"
        ):
            for writer, image in zip(writers, images, strict=True):
                writer.write(image, frame)
            frame_count += 1
    return frame_count, changed


def _remove_stale_frames(target: OutputTarget, count: int) -> None:
    """Remove frames left by a longer video of the same name, or saved in another format."""
    current = {target.get_frame_target(index).path for index in range(count)}
    for path in list_target_files(target.path):
        if path not in current:
            target.writer.remove(path)
