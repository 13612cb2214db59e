"""Read a request's images for one model, within the limits, and remember them for the conversation's next turn."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from utilities.checkpoint.files import IMAGE_PROCESSOR_CONFIG
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, RequestError
from utilities.media.processors import PROCESSORS, Processor
from utilities.media.sources import ImageError, ImageSource, SourceReader
from utilities.settings import Settings
from utilities.system.preparation import Slots, without_slots
from utilities.text.tokenizer import Vocabulary
from utilities.types import PromptImage

if TYPE_CHECKING:
    from torch import Tensor

    from utilities.media.decoding import ImageFile

PIXELS_PER_TOKEN = 128  # of option.max_request_tokens, which so limits what one request has decoded
CACHED_TENSOR_BYTES = 256 << 20
CACHED_LAYOUT_CHARACTERS = 16 << 20
SHAPE_KEYS = ("image_grid_thw", "image_sizes")  # the inputs that the engine's own thread reads

Tensors: TypeAlias = "dict[str, Tensor]"
Value = TypeVar("Value")

logger = logging.getLogger(__name__)


class Layout(NamedTuple):
    """What a prompt needs of an image. It is small, so it is remembered for longer than the pixels are."""

    text: str  # the placeholder's expansion
    token_count: int  # of the tokens in it that take the tower's outputs
    keys: tuple[str, ...]  # of the tower's inputs
    shapes: Tensors


class LazyInputs(Mapping[str, "Tensor"]):
    """An image's tensors, whose pixels are loaded whenever they are read.

    So a request holds only the image's file, however long it runs. The engine reads none of an image in its caches.
    """

    def __init__(self, layout: Layout, load: Callable[[], Tensors]) -> None:
        self._layout = layout
        self._load = load

    def __getitem__(self, key: str) -> Tensor:
        return (self._load() if key in self._layout.keys and key not in SHAPE_KEYS else self._layout.shapes)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.keys)

    def __len__(self) -> int:
        return len(self._layout.keys)


class ProcessedImage(NamedTuple):
    digest: bytes
    layout: Layout
    inputs: LazyInputs
    share_of_limit: float  # on a request's pixels


@dataclass(frozen=True)
class NoImages:
    """Stands in for the `ImageReader` of a model that takes none."""

    reason: str = "This model takes only text"
    placeholder: ClassVar[str] = ""
    chat_template: ClassVar[None] = None


class ImageReader:
    """Takes images from their sources to a prompt's text and a tower's inputs, on any number of threads."""

    def __init__(self, processor: Processor, token_id: int, settings: Settings) -> None:
        self.placeholder = processor.placeholder
        self.chat_template = processor.chat_template
        self._processor = processor
        self._token_id = token_id
        self._settings = settings
        self._max_pixels = max(PIXELS_PER_TOKEN * settings.max_request_tokens, settings.max_image_pixels)
        decoders = max(settings.num_threads // 4, 1)
        self._decoders = Slots(decoders, "have an image decoded")
        # malloc keeps freed memory for each thread, so a photo's worth would stay with every request's own.
        self._decoding_threads = ThreadPoolExecutor(decoders, thread_name_prefix="image")
        self._layouts: _Cache[Layout] = _Cache(CACHED_LAYOUT_CHARACTERS)
        self._tensors: _Cache[Tensors] = _Cache(CACHED_TENSOR_BYTES)

    def read(self, sources: Sequence[ImageSource], caller: bytes, field: str) -> Iterator[ProcessedImage]:
        """Yield a request's images. None is decoded until all are known to be within the limits.

        Only the same `caller` finds an image in the caches, or the time taken would reveal what others have sent.
        """
        for number, file in enumerate(self._open(sources, field), 1):
            key = caller + file.digest
            layout = self._layouts.get(key)
            if layout is None:
                with _naming(field, number), without_slots(), self._decoders.holding():
                    layout = self._process(file, key)[0]  # only the cache may keep the tensors
            inputs = LazyInputs(layout, partial(self._load_tensors, file, key))
            yield ProcessedImage(file.digest, layout, inputs, file.pixels / self._max_pixels)

    def place(self, images: Sequence[ProcessedImage], tokens: Sequence[int], field: str) -> tuple[PromptImage, ...]:
        """Return where a prompt's images lie in its tokens. Truncation may have dropped the first ones, but whole."""
        positions = [position for position, token in enumerate(tokens) if token == self._token_id]
        if positions and positions[-1] == len(tokens) - 1:
            raise RequestError(f"{field}: the prompt should end with text, and not with an image")
        if len(positions) > sum(image.layout.token_count for image in images):
            raise RequestError(f"{field}: the prompt has {self._processor.image_token} where it has no image")
        placed: list[PromptImage] = []
        while positions:
            image = images[-1 - len(placed)]
            count = image.layout.token_count
            if len(positions) < count:
                raise RequestError(
                    f"truncate: the last {len(tokens)} tokens begin inside image {len(images) - len(placed)}. Keep "
                    f"more, or at most {len(tokens) - positions[-1] - 1} to leave the image out"
                )
            placed.append(PromptImage(image.digest, tuple(positions[-count:]), image.inputs))
            del positions[-count:]
        return tuple(reversed(placed))

    def _open(self, sources: Sequence[ImageSource], field: str) -> list[ImageFile]:
        from utilities.media.decoding import ImageFile  # a model that takes only text runs without Pillow

        settings = self._settings
        if len(sources) > settings.max_images:
            raise RequestError(
                f"{field}: the request has {len(sources)} images, and option.limit_mm_per_prompt allows "
                f"{settings.max_images}"
            )
        source_reader = SourceReader(settings.allowed_media_domains)
        files = []
        for number, source in enumerate(sources, 1):
            with _naming(field, number):
                files.append(ImageFile(source_reader.read(source), settings.max_image_pixels))
        if (pixels := sum(file.pixels for file in files)) > self._max_pixels:
            raise RequestError(
                f"{field}: the images have {pixels} pixels in all, and the limit is {self._max_pixels}. Scale them "
                "down, or raise option.max_request_tokens"
            )
        return files

    def _process(self, file: ImageFile, key: bytes) -> tuple[Layout, Tensors]:
        text, tensors = self._decoding_threads.submit(lambda: self._processor.process(file.decode())).result()
        shapes = {name: tensors[name] for name in SHAPE_KEYS if name in tensors}
        layout = Layout(text, text.count(self._processor.image_token), tuple(tensors), shapes)
        self._layouts.put(key, layout, len(text))
        self._tensors.put(key, tensors, sum(tensor.nbytes for tensor in tensors.values()))
        return layout, tensors

    def _load_tensors(self, file: ImageFile, key: bytes) -> Tensors:
        return self._tensors.get(key) or self._process(file, key)[1]


def open_image_reader(
    checkpoint: Checkpoint, vocabulary: Vocabulary, settings: Settings, has_tower: bool
) -> ImageReader | NoImages:
    """Return what reads this model's images, or why it takes none. `has_tower` is whether the engine can run them."""
    model_type = checkpoint.stored_config.get("model_type")
    if checkpoint.is_gguf:
        return NoImages("A GGUF model takes only text, since its projector is not read. Serve the original checkpoint")
    if "vision_config" not in checkpoint.stored_config:
        return NoImages()
    if not settings.max_images:
        return NoImages("option.limit_mm_per_prompt turns images off")
    if not (has_tower and model_type in PROCESSORS):
        return NoImages(f"Only the text model of this {model_type} checkpoint is served. docs/images.md says why")
    if find_spec("PIL") is None:
        return NoImages("The server needs Pillow for images. Run: pip install pillow")
    PROCESSORS[model_type].check_options(settings.mm_processor_kwargs)
    try:
        processor = PROCESSORS[model_type](checkpoint, settings.mm_processor_kwargs)
    except LoadError as error:  # text needs none of the processor's files
        logger.warning("This model takes no images: %s", error)
        return NoImages("The checkpoint's processor cannot be read. The server's log says why")
    if not processor.class_name.endswith("ImageProcessor"):
        return NoImages(f"The checkpoint needs its {IMAGE_PROCESSOR_CONFIG} for images. Copy it from the base model")
    token_id = vocabulary.backend.token_to_id(processor.image_token)
    if token_id is None:
        return NoImages(f"The checkpoint's tokenizer needs the token {processor.image_token} for images")
    return ImageReader(processor, token_id, settings)


class _Cache(Generic[Value]):
    """Keeps the values that were used last, up to a total size. The newest is kept whatever its size."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: bytes, value: Value, size: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            while self._entries and self._room < size:
                _, (_, freed) = self._entries.popitem(last=False)
                self._room += freed
            self._entries[key] = value, size
            self._room -= size


@contextmanager
def _naming(field: str, number: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise RequestError(f"{field}: image {number} {error}") from None
