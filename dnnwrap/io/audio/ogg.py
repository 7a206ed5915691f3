"""Where FFmpeg needs help with Ogg."""

import re
from itertools import pairwise
from typing import Any, BinaryIO

from dnnwrap.io.audio.search import occurrences

_FIRST_PAGE, _HEADER_BYTES = re.compile(rb"OggS\0\x02\0{8}....\0{4}.{5}", re.DOTALL), 27


def links(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """The bytes of each joined file. FFmpeg would stop at one of another codec or rate."""
    starts, previous_end = [0], 0
    for start in occurrences(file, _FIRST_PAGE, _HEADER_BYTES, 0, size):
        if start != previous_end:  # else it is another stream of the same link
            starts.append(start)
        file.seek(start + _HEADER_BYTES - 1)
        lengths = file.read(file.read(1)[0])
        previous_end = start + _HEADER_BYTES + len(lengths) + sum(lengths)
    return list(pairwise([*starts, size]))


def vorbis_frames(packet: Any, samples_before: int) -> list[Any]:
    """In a file of one page, FFmpeg cuts the last packet short of the stream's length."""
    import av

    stream = packet.stream
    if not packet.has_sidedata("skip_samples") or not stream.duration:
        return packet.decode()
    queue = av.AudioFifo()
    for frame in stream.codec_context.decode(av.Packet(bytes(packet))):  # without FFmpeg's cut
        queue.write(frame)
    cut = int.from_bytes(bytes(packet.get_sidedata("skip_samples"))[4:8], "little")
    wanted = max(stream.duration - samples_before, queue.samples - cut)
    frame = queue.read(wanted if 0 < wanted < queue.samples else 0)  # 0 is all
    if frame is None:
        return []
    frame.pts = None
    return [frame]
