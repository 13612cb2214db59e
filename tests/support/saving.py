"""Tiny random checkpoints exactly as the installed transformers saves them, and their log-probabilities in it."""

import copy
import io
import json

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

from tests.support import tokenizers
from tests.support.checkpoints import VOCAB_SIZE, random_state

VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def wrapped(model_type, text_config, vision_config=None, **changes):
    """The config of a multimodal model around this text model."""
    vision_config = vision_config or {"model_type": AutoConfig.for_model(model_type).vision_config.model_type, **VISION}
    is_tied = text_config["tie_word_embeddings"]
    config = {"text_config": text_config, "vision_config": vision_config, "tie_word_embeddings": is_tied}
    return {"model_type": model_type, **config, **changes}


def auto_class(config):
    if hasattr(config, "vision_config"):
        return AutoModelForImageTextToText
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def save_model(folder, config, has_own_head=False, **save_options):
    """`has_own_head` is for a model that transformers always builds with a tied head."""
    defaults = {} if "text_config" in config else {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}
    parsed = AutoConfig.for_model(**copy.deepcopy(defaults | config))
    model = auto_class(parsed).from_config(parsed)
    if has_own_head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.load_state_dict(random_state(model), strict=False)
    model.save_pretrained(folder, **save_options)
    backend, special_tokens = tokenizers.byte_level()
    PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(folder)
    return folder


def load_model(folder):
    model_class = auto_class(AutoConfig.from_pretrained(folder))
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def log_probs(model, ids, source=None):
    """Return the log-probability of each token but the first. `source` is the input of an encoder."""
    if model.config.is_encoder_decoder:
        ids = [model.config.decoder_start_token_id, *ids]
        output = model(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([ids]))
    else:
        output = model(input_ids=torch.tensor([ids]), use_cache=False)
    return output.logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def rewrite_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    file.unlink()  # transformers may still have it mapped
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    return folder


def with_mxfp4_experts(folder):
    """Make a gpt-oss's experts random codes and exponents, as the published ones are stored."""
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    edit_json(folder / "config.json", quantization_config=quantization)
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, shape, generator=generator, dtype=torch.uint8)
        return tensors

    return rewrite_tensors(folder, quantize)


def keep_only_sentencepiece(folder, **changes):
    """Replace the tokenizer with a tokenizer.model trained with Llama 2's options, and return its processor."""
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "hard_vocab_limit": False, "minloglevel": 2, **changes}
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(tokenizers.CORPUS), model_writer=trained, **options)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
