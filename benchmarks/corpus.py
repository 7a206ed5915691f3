"""python -m benchmarks.corpus: `dnnwrap run` on WAV files of 10 s, maybe beside other checkouts."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

_ROOT = Path(__file__).parents[1]
_RATE, _SECONDS = 16_000, 10


def _write(folder: Path, count: int) -> None:
    folder.mkdir()
    clip = soundfile.read(_ROOT / "examples" / "speech.wav", dtype="int16")[0]
    noise = np.random.default_rng(0).integers(-100, 100, _RATE * _SECONDS, np.int16)
    samples = np.resize(clip // 2, len(noise)) + noise
    for index in range(count):
        soundfile.write(folder / f"{index:05}.wav", np.roll(samples, index), _RATE)


def _seconds(checkout: Path, inputs: Path, out: Path, flags: list[str]) -> float:
    command = [sys.executable, "-m", "dnnwrap", "run", "wenet-conv2d4", str(inputs), "-o", str(out)]
    shutil.rmtree(out, ignore_errors=True)
    start = time.perf_counter()
    subprocess.run([*command, *flags], cwd=checkout, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="other checkouts of dnnwrap")
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--cores", type=int, default=4)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    with tempfile.TemporaryDirectory() as scratch:
        corpus, out = Path(scratch, "corpus"), Path(scratch, "out")
        _write(corpus, options.files)
        first = None
        for number, checkout in enumerate((_ROOT, *options.others)):
            flags = ["--weights=random", f"--device={options.device}", f"--dtype={options.dtype}"]
            flags.append(f"--cache-dir={scratch}/store{number}")
            cold, warm = (_seconds(checkout, corpus, out, flags) for _ in range(2))
            last = np.load(max(out.glob("*.npy"))).astype(np.float64)
            first = last if first is None else first
            difference = np.linalg.norm(last - first) / np.linalg.norm(first)
            print(
                f"{checkout}: {cold:.1f} s with an empty store, and {warm:.1f} s with a warm one. "
                f"Its last result differs from this checkout's by {difference:.1e}."
            )


if __name__ == "__main__":
    main()
