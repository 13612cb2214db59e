"""Small images, and tiny processors of each family as transformers saves them."""

import base64
import io
import json

import numpy as np
import pytest
import transformers
from PIL import Image

from tests.support import tokenizers
from tests.support.checkpoints import llama_config
from tests.support.saving import edit_json, save_model, wrapped

QWEN = {
    "processor": "Qwen3VLProcessor",
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "image": {"patch_size": 2, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 400}},
}
TILED = {
    "processor": "Idefics3Processor",
    "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<row_1_col_1>"],
    "image_processor_type": "Idefics3ImageProcessor",
    "image": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "config": {"image_seq_len": 4},
}
# For each model type: its processor and that one's config, its special tokens, and its image processor's config.
PROCESSORS = {
    "idefics3": TILED,
    "smolvlm": TILED | {"processor": "SmolVLMProcessor", "image_processor_type": "SmolVLMImageProcessor"},
    "llava": {
        "processor": "LlavaProcessor",
        "tokens": ["<image>"],
        "image_processor_type": "CLIPImageProcessor",
        "image": {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        "config": {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    },
    "mistral3": {
        "processor": "PixtralProcessor",
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "image_processor_type": "PixtralImageProcessorFast",
        "image": {"size": {"longest_edge": 32}, "patch_size": 4},
        "config": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "gemma3": {
        "processor": "Gemma3Processor",
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "placeholder": "<start_of_image>",
        "image_processor_type": "Gemma3ImageProcessor",
        "image": {"size": {"height": 16, "width": 16}},
        "config": {"image_seq_length": 4},
    },
    "gemma4": {
        "processor": "Gemma4Processor",
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "image_processor_type": "Gemma4ImageProcessor",
        "image": {"patch_size": 2, "max_soft_tokens": 70},
    },
    "qwen3_vl": QWEN,
    "qwen3_5": QWEN,
}
# It writes images for the user alone, and trims each text.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n"
    "{% if message.content is string %}{{ message.content | trim }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text | trim }}{% elif message.role == 'user' %}PLACEHOLDER{% endif %}"
    "{% endfor %}{% endif %}{{ '</s>\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def add_processor(folder, model_type, template=TEMPLATE):
    """Write a tokenizer that has the family's tokens, a chat template and the processor's configs."""
    family = PROCESSORS[model_type]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {model_type}")
    named = family["tokens"] if isinstance(family["tokens"], dict) else {}
    tokens = list(named.values() or family["tokens"])
    backend, special_tokens = tokenizers.sentencepiece()
    backend.add_special_tokens(tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, pad_token="<unk>", **special_tokens
    )
    tokenizer.chat_template = template.replace("PLACEHOLDER", family.get("placeholder", tokens[0]))
    tokenizer.save_pretrained(folder)
    image_config = {"image_processor_type": family["image_processor_type"], **family["image"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(image_config))
    (folder / "processor_config.json").write_text(json.dumps(family.get("config", {})))
    return backend.token_to_id(tokens[0])


def save_vision_model(folder, **text_config):
    """A tiny LLaVA, whose images take 16 tokens each."""
    save_model(folder, wrapped("llava", llama_config(**text_config)))
    edit_json(folder / "config.json", image_token_index=add_processor(folder, "llava"))
    return folder


def noise(width=40, height=28, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"


def user(*parts):
    """A message of texts and images, in OpenAI's spelling."""
    return {"role": "user", "content": list(map(_part, parts))}


def _part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}
