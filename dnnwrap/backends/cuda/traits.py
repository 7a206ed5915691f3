"""What a GPU's backend and the audit's view of one must agree on."""

from typing import NamedTuple, Self

from dnnwrap.backends.cuda.kernels.provider import source_digest

TRIAL_LIMIT = 1 << 62  # engines change rank with size, so only the real size tells


class Versions(NamedTuple):
    cudnn: str | None  # None where the settings bar it
    nvrtc: str

    def identity(self, gpu: str) -> tuple[str, ...]:
        cudnn = [f"cuDNN {self.cudnn}"] if self.cudnn else []
        return (gpu, *cudnn, f"NVRTC {self.nvrtc}", source_digest())

    @classmethod
    def within(cls, identity: tuple[str, ...]) -> Self:
        given = {library: rest for library, _, rest in (each.partition(" ") for each in identity)}
        return cls(given.get("cuDNN"), given.get("NVRTC", ""))
