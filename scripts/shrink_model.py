"""A seeded one-layer model with granite's tokenizer, template and context, for quick checks.

python scripts/shrink_model.py FOLDER
"""

import argparse
from pathlib import Path

import torch
import transformers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    config = transformers.AutoConfig.from_pretrained(GRANITE, **SIZES)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)


if __name__ == "__main__":
    main()
