"""A JumpStart script for MPT on our engine, so that concurrent requests share its batches."""

import handlers
from utilities import (
    add_stopping_criteria_to_model_kwargs,
    format_djl_output,
    generate_text,
    model_output_to_batch_output,
    process_input,
)


class MptScript:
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


handle = handlers.create_handle(MptScript())
