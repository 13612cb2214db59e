"""MosaicML's llm-foundry as the oracle for MPT. It needs an older transformers, so it runs in a process of its own."""

import pickle
import subprocess
from contextlib import contextmanager
from functools import cache, partial

from tests.support import tokenizers
from tests.support.checkpoints import randomised
from tests.support.tools import ROOT, require


class FoundryError(Exception):
    """llm-foundry raised an error. The message is its traceback."""


class Foundry:
    def __init__(self, worker):
        self._worker = worker

    def write(self, folder, config):
        """Have llm-foundry build a model from `MPTConfig`'s arguments, and save it with every tensor random."""
        self._call("save", config, randomised(self._call("tensor_shapes", config)), str(folder))
        tokenizers.save(tokenizers.byte_level, folder)
        return folder

    def oracle(self, folder):
        """Return a function from tokens to llm-foundry's logits for them, [tokens, vocabulary] in fp32."""
        logits = cache(partial(self._call, "logits", str(folder)))
        return lambda tokens: logits(tuple(tokens))

    def config_keys(self):
        return self._call("config_keys")

    def _call(self, function, *arguments):
        pickle.dump((function, arguments), self._worker.stdin)
        self._worker.stdin.flush()
        result, error = pickle.load(self._worker.stdout)
        if error:
            raise FoundryError(error)
        return result


@contextmanager
def running_foundry():
    python = str(ROOT / ".venv-foundry/bin/python")
    require(python)
    command = [python, "-m", "tests.support.foundry_worker"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        yield Foundry(worker)
        worker.terminate()
