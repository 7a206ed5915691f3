"""Which library decodes a file. Its first bytes decide, and never its name."""

import io
import re
from contextlib import ExitStack
from typing import BinaryIO, cast

from dnnwrap.base.errors import InputError
from dnnwrap.io import faults
from dnnwrap.io.audio.blocks import Decoder
from dnnwrap.io.audio.ffmpeg import FFmpeg
from dnnwrap.io.audio.libsndfile import Libsndfile
from dnnwrap.io.checkpoints.regions import region

_HEAD = 4096  # bytes
_ID3 = re.compile(rb"ID3[\x02-\x04]..([\0-\x7f]{4})", re.DOTALL)
# Those that libsndfile has: by a plain header's tag, or by an extensible one's subformat.
_WAVE_CODECS = rb"[\x01-\x03\x06\x07\x11\x31\x38\x40]\0|\xfe\xff.{22}[\x01\x03\x06\x07]\0"

_Reader = type[FFmpeg] | type[Libsndfile] | str

# The first match decides. libsndfile takes uncompressed containers, since it is faster on them and
# notices one that is cut short. Text is the reason for refusing a file.
_READERS: dict[bytes, _Reader] = {
    # Such a container around a codec that libsndfile lacks, or whose length it only estimates.
    rb"RIFF....WAVE(?>.*?fmt ..\0\0)(?!%b)" % _WAVE_CODECS: FFmpeg,
    rb"riff(?>.*?fmt .{20})(?!%b)" % _WAVE_CODECS: FFmpeg,  # W64
    rb"NIST_1A\n.*\nsample_coding [^\n]*embedded-shorten": FFmpeg,
    rb"caff....desc.{16}(?!lpcm|ulaw|alaw)": FFmpeg,
    rb"FORM....AIFC.*?COMM.{22}(MAC[36]|QDM[2C]|G722|ADP4|Qclp)": FFmpeg,
    # One whose length was never written: by a recorder that crashed, or to a pipe.
    rb"RIFF....WAVE(?>.*?data)\0{4}|caff.*?data\xff{8}": FFmpeg,
    # The containers themselves.
    rb"(RIF[FX]|RF64)....WAVE|riff|caff|FORM....(AIF[FC]|8SVX|16SV)": Libsndfile,
    rb"\.snd|dns\.|NIST|fap | paf|Creative|PVF1|2BIT|Extended Ins|ALawSoundFil": Libsndfile,
    rb"\x64\xa3[\0-\x07]\0|\0[\0-\x07]\xa3\x64": Libsndfile,  # IRCAM
    rb"MATLAB 5|\0\0\x03\xe8\0\0\0\x01\0\0\0\x01|\0\0\0\0\x01\0\0\0\x01\0\0\0": Libsndfile,
    rb"\xf0\x7e.\x01|\x01\x04|[\0-\x3f]...\0\0..\0\x02\0\0": Libsndfile,  # SDS, MPC 2000 and HTK
    rb"PK\x03\x04": "is an archive, such as .npz or .pt. Save one array with numpy.save",
    rb".{257}ustar": "is a tar archive, such as a shard. Unpack it, and list its files",
    rb"(?i)(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat |\[playlist\])": (
        "is a playlist, and no file or address that it names is opened. Give the audio itself"
    ),
    rb"": FFmpeg,
}


def open_decoder(owner: ExitStack, file: BinaryIO) -> Decoder:
    reader, start, head = _identified(file)
    with faults.reading("it"):
        faults.refuse_stand_in(head)
    if isinstance(reader, str):
        raise InputError(f"it {reader}.")
    if start and reader is Libsndfile:  # FFmpeg passes over tags itself, and finds MP3s by them
        file = cast(BinaryIO, region(file, start, file.seek(0, io.SEEK_END) - start))
    return reader(owner, file, head)


def is_compressed(file: BinaryIO) -> bool:
    return _identified(file)[0] is FFmpeg


def _identified(file: BinaryIO) -> tuple[_Reader, int, bytes]:
    """With where it starts, which is behind any ID3 tag, and its first bytes."""
    start = file.seek(0)
    head = file.read(_HEAD)
    if tag := _ID3.match(head):
        start = file.seek(tag.end() + sum(byte << 7 * n for n, byte in enumerate(tag[1][::-1])))
        head = file.read(_HEAD)
    reader = next(each for magic, each in _READERS.items() if re.match(magic, head, re.DOTALL))
    return reader, start, head
