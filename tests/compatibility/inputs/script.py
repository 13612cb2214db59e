"""A user's JumpStart script, as docs/migration.md shows it, on our engine or on a model of transformers'."""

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


class Script:
    initialized = False

    def initialize(self, properties):
        self.model = handlers.load_model(properties)
        self.tokenizer = self.model.tokenizer
        self.initialized = True

    @format_djl_output
    def inference(self, inputs):
        prompts, kwargs = process_input(inputs, input_data_as_list=False)
        kwargs = add_stopping_criteria_to_model_kwargs(kwargs, self.tokenizer)
        return model_output_to_batch_output(generate_text(self.model, self.tokenizer, prompts, kwargs), kwargs)


class TransformersScript(Script):
    def initialize(self, properties):
        dtype = get_torch_dtype_from_str("fp32")
        self.model = AutoModelForCausalLM.from_pretrained(properties["model_id"], dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(properties["model_id"])
        self.initialized = True
