"""llama.cpp's converter, for a folder from synthetic.py, whose tokenizer it would not know.

python scripts/synthetic_gguf.py FOLDER --outtype bf16 --outfile FILE
"""

import importlib
import sys
from pathlib import Path

CONVERTER = Path(sys.prefix) / "llama.cpp"  # `scripts/setup dev` fetches it.

if __name__ == "__main__":
    sys.path[:0] = [str(CONVERTER), str(CONVERTER / "gguf-py")]
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    importlib.import_module("convert_hf_to_gguf").main()
