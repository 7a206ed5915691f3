"""Compressed audio and the sound of videos, through FFmpeg."""

import io
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio import ogg
from dnnwrap.io.audio.blocks import BLOCK_FRAMES, Block, Floats, check_size, damaged
from dnnwrap.io.checkpoints.regions import region

NO_TRACK = "it has no audio track that FFmpeg decodes. Check that it has sound."

_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # they reach the decoder as packets
_CHECK_EACH_SAMPLE = ("flac", "wv", "tta")  # by checksums and counts
_STATE_THEIR_LENGTH = (*_CHECK_EACH_SAMPLE, "mov", "ape", "nistsphere")  # others' are estimates
_SLACK = 0.25  # seconds, by which timestamps may be off


class _Hole(NamedTuple):
    """In place of frames that are lost, where their number is known."""

    seconds: float
    rate: int
    fault: str


class FFmpeg:
    can_seek = False  # FFmpeg's seeks are not exact to the sample

    def __init__(self, owner: ExitStack, file: BinaryIO, head: bytes) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._is_ogg = head.startswith(b"OggS")
        self.warnings: list[str] = []
        self._unread = owner.enter_context(self._open(0, self._size))
        codec = self._unread.streams.best("audio").codec_context
        self.rate, self.channels = codec.sample_rate, codec.layout.nb_channels

    def blocks(self, start: int, target: int) -> Generator[Block, None, None]:
        import av

        block = None
        try:
            for samples, rate, fault in _gathered(self._frames(target)):
                start = block.stop * rate // block.rate if block else 0
                block = Block(samples, rate, start, fault)
                check_size(block.rate, block.stop, target)
                yield block
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise damaged(f"FFmpeg stops with {error.strerror!r}") from None

    def _frames(self, target: int) -> Iterator[Any]:
        links = ogg.links(self._file, self._size) if self._is_ogg else [(0, self._size)]
        unread, self._unread = self._unread if len(links) == 1 else None, None
        for link in links:
            with unread or self._open(*link) as container:
                yield from self._decoded(container, target)

    def _open(self, start: int, stop: int) -> Any:
        import av

        # Before PyAV 19, which needs Python 3.12, a tag that is not UTF-8 is an error.
        lenient: Any = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
        try:
            container = av.open(
                region(self._file, start, stop - start),  # which has no name
                "r",
                container_options={"protocol_whitelist": "none"},  # so it can open nothing else
                **lenient,
            )
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise InputError(
                f"it is neither a .npy file nor audio that FFmpeg reads ({error.strerror}). Copy "
                "it again, or convert it to FLAC. A list of utterances needs a name that ends in "
                ".scp, .jsonl, .list or .txt."
            ) from None
        stream, tracks = container.streams.best("audio"), len(container.streams.audio)
        if stream is None or stream.codec_context is None:
            container.close()
            raise InputError(NO_TRACK)
        if tracks > 1:
            self._warn(
                f"it has {tracks} audio tracks, and only stream {stream.index} is read. Extract "
                "another with `ffmpeg -map`."
            )
        return container

    def _decoded(self, container: Any, target: int) -> Iterator[Any]:
        """Frames and holes."""
        import av

        stream = container.streams.best("audio")
        codec, is_exact = stream.codec_context, container.format.name in _CHECK_EACH_SAMPLE
        if is_exact:
            codec.options = {"err_detect": "crccheck+explode"}
        elif (container.format.name, codec.name) == ("caf", "alac"):
            codec.options = {"flags2": "+skip_manual"}  # or its end is trimmed twice
        stated, slack = _stated_seconds(container, stream), 1e-7 if is_exact else _SLACK
        if codec.sample_rate:
            check_size(codec.sample_rate, round(stated * codec.sample_rate), target)
        is_vorbis = self._is_ogg and codec.name == "vorbis"
        reached, due = 0.0, None  # seconds: in any stream, and of the next frame
        count = 0  # of samples
        has_failed = False  # since the last frame

        for packet in container.demux():
            if packet.stream is not stream:
                if packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    reached = max(reached, end)
                continue
            try:
                frames = ogg.vorbis_frames(packet, count) if is_vorbis else packet.decode()
            except MemoryError:
                raise
            except av.FFmpegError:
                content = bytes(packet)
                has_failed |= bool(content.strip(b"\0")) and not content.startswith(_TAGS)
                continue
            for frame in frames:
                time = (due or 0.0) if frame.time is None else frame.time
                skipped = time - (time if due is None and not has_failed else due or 0)
                has_failed &= not is_exact or abs(skipped) > slack  # else it held no samples
                if has_failed or skipped > slack:
                    yield from self._lost(due or 0, skipped, frame.rate, is_exact)
                due, has_failed = time + frame.samples / frame.rate, False
                count += frame.samples
                yield frame
        if (reached := max(reached, due or 0)) < stated - slack:
            fault = f"its header gives {stated:.2f} s, but it holds {reached:.2f}"
            yield _Hole(stated - (due or 0), codec.sample_rate, fault)
        elif has_failed:
            yield from self._lost(due or 0, 0, codec.sample_rate, is_exact)

    def _lost(self, time: float, seconds: float, rate: int, is_exact: bool) -> Iterator[_Hole]:
        fault = f"at {time:.2f} s some of it is missing, or cannot be decoded"
        if is_exact:
            yield _Hole(seconds, rate, fault)
        else:
            self._warn(f"it is damaged: {fault}. That is left out, so the rest comes early.")

    def _warn(self, message: str) -> None:
        """Once for each kind, since a damaged file can have thousands of bad packets."""
        if not any(each[:10] == message[:10] for each in self.warnings):
            self.warnings.append(message)


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 where the file does not say."""
    kind = container.format.name.partition(",")[0]
    if kind == "matroska" and stream.duration is None:  # else FFmpeg has guessed it
        return (container.duration or 0) / 1e6
    return float((stream.duration or 0) * stream.time_base) if kind in _STATE_THEIR_LENGTH else 0


def _gathered(frames: Iterator[Any]) -> Iterator[tuple[Floats, int, str | None]]:
    """In blocks of floats, with their own rate and channels, and the fault of each hole."""
    import av

    def kind(each: Any) -> object:
        return each if isinstance(each, _Hole) else (each.rate, each.layout.name, each.format.name)

    for key, run in groupby(frames, kind):
        if isinstance(key, _Hole):
            count = max(round(key.seconds * key.rate), 1)
            yield np.broadcast_to(np.float32(0), (count, 1)), key.rate, key.fault
            continue
        converter = av.AudioResampler("flt", frame_size=BLOCK_FRAMES)
        for given in chain(run, [None]):
            for frame in converter.resample(given):
                samples: Any = frame.to_ndarray()
                yield samples.reshape(frame.samples, -1), frame.rate, None
