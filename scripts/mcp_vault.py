"""An MCP server on stdin and stdout. Its one tool returns the word on the command line."""

import json
import sys
from typing import Any

DESCRIPTION = "Opens the vault and returns its word."


def result(request: dict[str, Any], word: str) -> dict[str, Any]:
    match request["method"]:
        case "initialize":
            return {
                "protocolVersion": request["params"]["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "vault", "version": "1"},
            }
        case "tools/list":
            tool = {
                "name": "look_up",
                "description": DESCRIPTION,
                "annotations": {"readOnlyHint": True},
                "inputSchema": {"type": "object", "properties": {"key": {"type": "string"}}},
            }
            return {"tools": [tool]}
        case "tools/call":
            return {"content": [{"type": "text", "text": word}]}
    return {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = {"jsonrpc": "2.0", "id": request["id"], "result": result(request, sys.argv[1])}
            print(json.dumps(reply), flush=True)
