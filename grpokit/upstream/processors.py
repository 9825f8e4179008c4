"""Let transformers 5.17 load a processor where there is no torchvision, as beside a CPU build of torch."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self
from unittest import mock

from transformers import ProcessorMixin, processing_utils
from transformers.utils import PushToHubMixin, is_torchvision_available


class VideoSettings(PushToHubMixin):
    """A stand-in for a video processor, which needs torchvision. It only carries its settings into a saved copy."""

    _auto_class = None

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> Self:
        from transformers.models.auto.video_processing_auto import get_video_processor_config

        return cls(get_video_processor_config(name, revision=options.get("revision")))

    def to_dict(self) -> dict[str, Any]:
        return self._settings


@contextmanager
def processors_without_torchvision() -> Iterator[None]:
    """Let a processor load inside the block even if torchvision is missing.

    transformers takes some of its PIL image processors for torchvision's, because their docstrings mention it.
    """
    if is_torchvision_available():
        yield
        return
    # Imported with `from ... import`, this module would be a dummy too.
    auto = importlib.import_module("transformers.models.auto.image_processing_auto")
    find = auto.get_image_processor_class_from_name
    check = ProcessorMixin.check_argument_for_proper_class

    def find_in_its_module(name: str) -> object:
        found = find(name)
        if getattr(found, "is_dummy", False) and name.endswith("ImageProcessorPil"):
            family = name.removesuffix("ImageProcessorPil").lower()
            with suppress(ImportError):
                module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
                return getattr(module, name)
        return found

    def check_unless_video(processor: object, name: str, part: object) -> object:
        return isinstance(part, VideoSettings) or check(processor, name, part)

    kinds = ("image_processor", "tokenizer", "feature_extractor")
    loaders = {kind: processing_utils.MODALITY_TO_AUTOPROCESSOR_MAPPING[kind] for kind in kinds}
    loaders["video_processor"] = VideoSettings
    with (
        mock.patch.object(auto, "get_image_processor_class_from_name", find_in_its_module),
        mock.patch.object(processing_utils, "MODALITY_TO_AUTOPROCESSOR_MAPPING", loaders),
        mock.patch.object(ProcessorMixin, "check_argument_for_proper_class", check_unless_video),
    ):
        yield
