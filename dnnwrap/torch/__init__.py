"""dnnwrap inside an existing PyTorch model. The names in `__all__` are public."""

from dnnwrap.base.errors import Error

try:
    from dnnwrap.torch.converting import convert
    from dnnwrap.torch.drop_in import released
    from dnnwrap.torch.drop_in.survey import accelerate, report, restore
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise

    class _MissingError(Error, ImportError):
        pass

    raise _MissingError("dnnwrap.torch needs PyTorch. Install it: pip install torch.") from None

released.register()

__all__ = ["accelerate", "convert", "report", "restore"]
