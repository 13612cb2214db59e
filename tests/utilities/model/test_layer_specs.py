"""Attention and RoPE that differ from layer to layer, against transformers."""

from dataclasses import replace

from handlers.llama import LlamaService
from tests.support.checkpoints import llama_config, write_model
from tests.support.driving import divergence_from, in_transformers, random_prompt

WINDOW = 9


class MixedLayers(LlamaService):
    """SmolLM3, with a sliding window and no RoPE in its second layer."""

    model_types = ()

    def decoder_spec(self, checkpoint):
        checkpoint.config |= {"model_type": "llama", "layer_types": None}
        spec = super().decoder_spec(checkpoint)
        first, second = spec.layers
        return replace(
            spec, layers=[first, replace(second, attention=replace(second.attention, window=WINDOW), rope=None)]
        )


def test_each_layer_has_its_own_window_and_rope(tmp_path, any_backend):
    mixed = {"no_rope_layers": [1, 0], "layer_types": ["full_attention", "sliding_attention"], "sliding_window": WINDOW}
    folder = write_model(tmp_path, llama_config(model_type="smollm3", use_sliding_window=True, pad_token_id=0, **mixed))
    service = MixedLayers()
    service.initialize({"model_id": folder, "dtype": "fp32", "max_model_len": 64, **any_backend})
    assert divergence_from(in_transformers(folder), service, [random_prompt(40), random_prompt(3)], new_tokens=3) < 1e-8
