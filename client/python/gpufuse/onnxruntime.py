"""ONNX Runtime's own sessions, with gpufuse as their first execution provider."""

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import onnxruntime
from onnxruntime import InferenceSession as _Session

from . import _native
from .connection import connect
from .errors import Error

PROVIDER = "GpufuseExecutionProvider"
_registering = threading.Lock()


def library_path() -> str:
    """The plugin, for whoever registers it with the runtime themselves."""
    path = _native.library_path("onnxruntime")
    if not os.path.exists(path):
        cause = "gpufuse was built without ONNX Runtime's headers; see docs/onnxruntime.md"
        raise Error(f"there is no {path}: {cause}", "unsupported")
    return os.path.abspath(path)


@functools.cache
def _device() -> Any:
    def listed() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23):
        raise Error(f"ONNX Runtime {onnxruntime.__version__} is older than 1.23", "unsupported")
    with _registering:
        if not listed():
            onnxruntime.register_execution_provider_library(PROVIDER, library_path())
    return listed()[0]


def provider(
    *,
    socket: str | os.PathLike[str] | None = None,
    instance: str | None = None,
    label: str | None = None,
    precision: Literal["tf32", "f16"] | None = None,
) -> tuple[str, dict[str, str]]:
    """An entry for a list of `providers`. It registers the plugin, and starts the user's daemon if
    none answers and no socket is named."""
    if precision not in (None, "tf32", "f16"):
        raise Error(f"the precision is tf32 or f16, not {precision!r}")
    _device()
    if socket is None and not os.environ.get("GPUFUSE_SOCKET"):
        try:
            connect(instance=instance, start=True).close()
        except Error as error:
            warnings.warn(f"gpufuse: {error}", RuntimeWarning, stacklevel=2)
    path = None if socket is None else os.path.abspath(socket)
    options = {"socket": path, "instance": instance, "label": label, "precision": precision}
    return PROVIDER, {key: value for key, value in options.items() if value is not None}


class _StandsForTheRuntimes(type):
    """The class makes the runtime's own sessions, and counts all of those as its instances."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        session = super().__call__(*arguments, **options)
        if cls is InferenceSession:
            session.__class__ = _Session
        return session

    def __instancecheck__(cls, thing: Any) -> bool:
        kind = _Session if cls is InferenceSession else cls
        return issubclass(type(thing), kind)


class InferenceSession(_Session, metaclass=_StandsForTheRuntimes):  # type: ignore[misc]
    """Takes the arguments of onnxruntime.InferenceSession, and those of provider()."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        own = {key: options.pop(key, None) for key in ("socket", "instance", "label", "precision")}
        ours, settings = provider(**own), sess_options or onnxruntime.SessionOptions()
        others: list[Any] = list(providers or ["CPUExecutionProvider"])
        if provider_options:
            others = list(zip(others, provider_options, strict=True))
        others = [each for each in others if each != PROVIDER]  # as among the available ones
        if saved := settings.optimized_model_filepath:  # the runtime cannot save our nodes
            _Session(path_or_bytes, settings, others, **options)
        has_name = PROVIDER in onnxruntime.get_available_providers()  # from 1.25 on
        if not has_name and not settings.has_providers():
            settings.add_provider_for_devices([_device()], ours[1])
        try:
            settings.optimized_model_filepath = ""
            super().__init__(
                path_or_bytes, settings, [ours, *others] if has_name else None, **options
            )
        finally:
            settings.optimized_model_filepath = saved
