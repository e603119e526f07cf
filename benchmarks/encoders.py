"""What 8-bit layers cost a pretrained text encoder: python benchmarks/encoders.py MODEL...

The figure is the relative distance of the last hidden states from those in float32. It is given as the mean
and the worst over the tokens of the shipped configs' prompts. It runs on a CPU.
"""

import copy
import sys

import torch
import transformers

from aotpress.config import read_config, shipped
from aotpress.precision.apply import quantize
from aotpress.precision.rounding import rounded_activations


@torch.no_grad()
def main(name: str) -> None:
    tokenizer, model = (
        each.from_pretrained(name) for each in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    model = (model.encoder if model.config.is_encoder_decoder else model).float()
    prompts = (read_config(each).examples[0].get("prompt") for each in shipped())
    inputs = [tokenizer(each, return_tensors="pt") for each in set(prompts) if isinstance(each, str)]
    expected = torch.cat([model(**each).last_hidden_state[0] for each in inputs])
    for scheme in ("none", "int8", "fp8"):
        half = copy.deepcopy(model).bfloat16()
        quantize(dict(half.named_modules()), {"": scheme})
        with rounded_activations(half):
            actual = torch.cat([half(**each).last_hidden_state[0] for each in inputs])
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        print(
            f"{name}, {scheme}: mean {errors.mean():.4f}, worst {errors.max():.4f}, of {len(errors)} tokens"
        )


if __name__ == "__main__":
    for each in sys.argv[1:]:
        main(each)
