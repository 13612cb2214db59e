"""A JumpStart script for MPT that loads its own transformers model, and answers one request at a time."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import handlers
from utilities import (
    add_stopping_criteria_to_model_kwargs,
    format_djl_output,
    generate_text,
    get_torch_dtype_from_str,
    model_output_to_batch_output,
    process_input,
)


class MptScript:
    initialized = False

    def initialize(self, properties):
        checkpoint = properties.get("model_id") or properties["model_dir"]
        dtype = get_torch_dtype_from_str(properties.get("dtype"))
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, trust_remote_code=False)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.initialized = True

    @format_djl_output
    def inference(self, inputs):
        prompts, kwargs = process_input(inputs, input_data_as_list=False)
        kwargs = add_stopping_criteria_to_model_kwargs(kwargs, self.tokenizer)
        return model_output_to_batch_output(generate_text(self.model, self.tokenizer, prompts, kwargs), kwargs)


handle = handlers.create_handle(MptScript())
