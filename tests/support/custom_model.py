"""A user's entry point: a subclass with an `inference` of its own, over a model that sometimes fails."""

from handlers import create_handle
from handlers.mpt import MptService

FAILING_PROMPT_TOKENS = 7


class CustomService(MptService):
    def initialize(self, properties):
        super().initialize(properties)
        runner = self.engine.runner

        def fails_at_the_third_step(step, questions):
            if any(work.start == FAILING_PROMPT_TOKENS + 1 for work in step):
                raise RuntimeError("injected\nfault")
            return runner(step, questions)

        self.engine.runner = fails_at_the_third_step

    def inference(self, inputs):
        if inputs.get_property("x-crash"):
            raise KeyError("oops")
        return super().inference(inputs).add_property("X-Custom", "yes")


handle = create_handle(CustomService())
