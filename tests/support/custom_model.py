"""A user's entry point: a subclass with an `inference` of its own, over a model that sometimes fails."""

from handlers import create_handle
from handlers.mpt import MptService
from tests.support.driving import fail_at_step
from tests.support.runners import ObservedRunner

FAILING_PROMPT_TOKENS = 7


def fail_at_the_third_step(step):
    """Fail the step that would produce the third token after a prompt of `FAILING_PROMPT_TOKENS`."""
    if any(scheduled.start == FAILING_PROMPT_TOKENS + 1 for scheduled in step):
        raise RuntimeError("injected\nfault")


class CustomService(MptService):
    def initialize(self, properties):
        super().initialize(properties)
        self.engine.runner = ObservedRunner(self.engine.runner, fail_at_the_third_step)

    def inference(self, inputs):
        if inputs.get_property("x-crash"):
            raise KeyError("oops")
        if inputs.get_property("x-break-the-device"):
            fail_at_step(self, 1, for_good=True)
        return super().inference(inputs).add_property("X-Custom", "yes")


handle = create_handle(CustomService())
