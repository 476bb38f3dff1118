"""Text as a string of Lark, for our own grammars and for clients'."""

import json


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
