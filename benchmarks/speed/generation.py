"""Times `generate` of distilgpt2, in float32 and under `autocast`. It needs `make bert`.

.venv-bert/bin/python -m benchmarks.speed.generation
"""

from __future__ import annotations

import functools

import huggingface_hub
import keras_hub
import numpy as np

import tf_mixed
from benchmarks.common import timing

_LENGTH, _PROMPT = 40, [464, 2057, 286, 262, 1110, 373, 257, 845]


def main() -> None:
    names = ["config.json", "model.safetensors", "vocab.json", "merges.txt"]
    folder = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=names)
    tokens = np.int32([_PROMPT + [0] * (_LENGTH - len(_PROMPT))])
    prompt = {"token_ids": tokens, "padding_mask": tokens > 0}
    for xla in (False, True):
        contenders = {}
        for method in ("float32", "autocast"):
            model = keras_hub.models.GPT2CausalLM(keras_hub.models.Backbone.from_preset(folder))
            model = tf_mixed.autocast(model) if method == "autocast" else model
            model.compile(sampler="greedy", jit_compile=xla)
            contenders[method] = functools.partial(model.generate, prompt, stop_token_ids=None)
        exact, found = (generate()["token_ids"] for generate in contenders.values())
        same = {"autocast": f"{np.mean(exact == found):.0%}"}
        title = f"{_LENGTH - len(_PROMPT)} tokens, {'XLA' if xla else 'no XLA'}"
        timing.show(title, timing.interleaved(contenders, 7), "float32", same=same)


if __name__ == "__main__":
    main()
