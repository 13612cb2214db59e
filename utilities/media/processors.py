"""Make a vision tower's tensors of an image, and the text that stands for the image in a prompt.

The tensors come from transformers' image processors, in the versions that need only Pillow. The processors around them,
which also write the text, cannot be loaded without torchvision, so each form of that text is a class here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import transformers
from pydantic import BaseModel, PositiveInt, ValidationError

from utilities.checkpoint.config import IS_TRANSFORMERS_4
from utilities.checkpoint.files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG, read_optional_json
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, RequestError, describe_validation_error, one_line

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

TEMPLATE_FILE = "chat_template.json"


class ProcessorConfig(BaseModel):
    """What we read of processor_config.json, with transformers' defaults."""

    image_processor: dict[str, Any] | None = None
    image_seq_len: PositiveInt = 169  # Idefics3's
    image_seq_length: PositiveInt = 256  # Gemma 3's
    patch_size: PositiveInt | None = None
    spatial_merge_size: PositiveInt = 1


class Processor(ABC):
    """A checkpoint's way with images. `options` replace values of its image processor's config."""

    placeholder: ClassVar[str]  # what a chat template writes for an image
    image_token: ClassVar[str]  # each one in the placeholder's expansion takes one of the tower's outputs
    OPTIONS: ClassVar[tuple[str, ...]] = ()  # the keys that option.mm_processor_kwargs may have

    def __init__(self, checkpoint: Checkpoint, options: dict[str, Any]) -> None:
        try:
            self._config = ProcessorConfig.model_validate(read_optional_json(checkpoint.folder / PROCESSOR_CONFIG))
        except ValidationError as error:
            raise LoadError(describe_validation_error(error, prefix=f"{PROCESSOR_CONFIG}: ")) from None
        stored = self._config.image_processor or read_optional_json(checkpoint.folder / IMAGE_PROCESSOR_CONFIG)
        self.chat_template: str | None = read_optional_json(checkpoint.folder / TEMPLATE_FILE).get("chat_template")
        self._image_config = stored | options
        self._model_config = checkpoint.stored_config
        self.class_name = str(stored.get("image_processor_type") or "").removesuffix("Fast").removesuffix("Pil")

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> None:
        if unknown := options.keys() - set(cls.OPTIONS):
            known = ", ".join(cls.OPTIONS) or "no keys"
            raise LoadError(f"option.mm_processor_kwargs: this model takes {known}, got {min(unknown)}")

    def process(self, image: Image) -> tuple[str, dict[str, Tensor]]:
        """Return what the placeholder expands to for this image, and the tower's inputs."""
        options = self._call_options()
        if IS_TRANSFORMERS_4:  # it would take the rows of an image that has only 1 or 3 for its channels
            options["input_data_format"] = "channels_last"
        try:
            outputs = dict(self._image_processor([[image]], return_tensors="pt", **options))
        except (ImportError, KeyError, TypeError, ValueError) as error:
            culprits = f"{IMAGE_PROCESSOR_CONFIG} and option.mm_processor_kwargs"
            raise RequestError(f"{self.class_name} fails ({one_line(error)}). Check {culprits}", 500) from None
        return self._expand(outputs), outputs

    @cached_property
    def _image_processor(self) -> Any:
        """It is made for the first image, since importing it takes a while."""
        # Before transformers 5.4, the class that uses Pillow has the plain name.
        found = getattr(transformers, f"{self.class_name}Pil", None) or getattr(transformers, self.class_name, None)
        if found is None:
            raise RequestError(f"This model's images need {self.class_name}. Run: pip install -U transformers", 500)
        return found.from_dict(self._image_config)

    def _call_options(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def _expand(self, outputs: dict[str, Any]) -> str:
        """Return the placeholder's expansion, and take out of `outputs` whatever the tower does not read."""


class TiledProcessor(Processor):
    """Idefics3's and SmolVLM's form: the image's tiles, row by row, and then all of it scaled down to one tile."""

    placeholder = image_token = "<image>"
    OPTIONS = ("do_image_splitting", "size")
    BORDER = "<fake_token_around_image>"

    def _call_options(self) -> dict[str, Any]:
        return {"return_row_col_info": True}

    def _expand(self, outputs: dict[str, Any]) -> str:
        rows, columns = (range(1, int(outputs.pop(key)[0][0]) + 1) for key in ("rows", "cols"))
        outputs.pop("pixel_attention_mask", None)  # one image's tiles are all of a size, so it is all ones
        tile = self.image_token * self._config.image_seq_len
        lines = ["".join(f"{self.BORDER}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows]
        whole = f"{self.BORDER}<global-img>{tile}{self.BORDER}"
        return "\n".join([*lines, "", whole]) if lines else whole


class LlavaProcessor(Processor):
    """A token for each patch."""

    placeholder = image_token = "<image>"

    def _expand(self, outputs: dict[str, Any]) -> str:
        # The model's config is what the tower follows. Older checkpoints do not repeat it in the processor's.
        tower = self._model_config.get("vision_config", {})
        patch_size = tower.get("patch_size") or self._config.patch_size or 14
        height, width = outputs["pixel_values"].shape[-2:]
        has_class_token = tower.get("model_type", "clip_vision_model") == "clip_vision_model"
        drops_first = self._model_config.get("vision_feature_select_strategy", "default") == "default"
        count: int = (height // patch_size) * (width // patch_size) + has_class_token - drops_first
        return self.image_token * count


class PixtralProcessor(Processor):
    """Mistral 3's form: a token for each square of merged patches, and a break after each row."""

    placeholder = image_token = "[IMG]"
    OPTIONS = ("size",)

    @property
    def _square(self) -> int:
        return (self._config.patch_size or 16) * self._config.spatial_merge_size

    def _call_options(self) -> dict[str, Any]:
        return {"patch_size": self._square}

    def _expand(self, outputs: dict[str, Any]) -> str:
        rows, columns = (int(side) // self._square for side in outputs["image_sizes"][0])
        return "[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]"


class Gemma3Processor(Processor):
    """As many tokens for every image, in a paragraph of their own."""

    placeholder = "<start_of_image>"
    image_token = "<image_soft_token>"

    def _call_options(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def _expand(self, outputs: dict[str, Any]) -> str:
        del outputs["num_crops"]
        return f"\n\n<start_of_image>{self.image_token * self._config.image_seq_length}<end_of_image>\n\n"


class Gemma4Processor(Processor):
    """As many tokens as the image's shape fits in a budget."""

    placeholder = image_token = "<|image|>"
    OPTIONS = ("max_soft_tokens",)

    def _expand(self, outputs: dict[str, Any]) -> str:
        return f"<|image>{self.image_token * int(outputs.pop('num_soft_tokens_per_image')[0])}<image|>"


class QwenProcessor(Processor):
    """A token for each square of merged patches."""

    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    image_token = "<|image_pad|>"
    OPTIONS = ("max_pixels", "min_pixels")

    def __init__(self, checkpoint: Checkpoint, options: dict[str, Any]) -> None:
        super().__init__(checkpoint, options)
        # transformers 4 drops the config's `size`, which holds the same two numbers.
        size = self._image_config.get("size") or {}
        for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            self._image_config[key] = self._image_config.get(key) or size.get(edge)

    def _expand(self, outputs: dict[str, Any]) -> str:
        count: int = int(outputs["image_grid_thw"].prod()) // self._image_processor.merge_size**2
        return self.placeholder.replace(self.image_token, self.image_token * count)


# By the `model_type` of the whole checkpoint.
PROCESSORS: dict[str, type[Processor]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "idefics3": TiledProcessor,
    "llava": LlavaProcessor,
    "mistral3": PixtralProcessor,
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
    "qwen3_vl": QwenProcessor,
    "qwen3_vl_moe": QwenProcessor,
    "smolvlm": TiledProcessor,
}
