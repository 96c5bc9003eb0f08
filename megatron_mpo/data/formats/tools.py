"""Bring tool definitions and tool calls to the form that a server gives a chat template."""

import json
from typing import Any

from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import parse_json
from megatron_mpo.data.readers.tables import as_written

_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")
_BESIDE_ARGUMENTS = {"name", "id", "call_id", "type", "index"}


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Each function as {"type": "function", "function": ...}, as in an OpenAI request."""
    tools = []
    for tool in _objects(value, "tools"):
        if "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        elif "type" not in tool:
            tool = {"type": "function", **tool}
        function = tool.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadExample("wrong type", f"each of tools must be a function with a name, not {tool!r:.60}")
        if isinstance(function.get("parameters"), str):  # as tables store it, to keep one type in the column
            tool = tool | {"function": function | {"parameters": parse_json(function["parameters"], "parameters")}}
        tools.append(as_written(tool, "tools"))
    return tools


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}, with its id if it has one."""
    calls = []
    for call in _objects(value, "a tool call"):
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            raise BadExample("wrong type", f"a tool call must have a name and arguments, not {call!r:.60}")
        given = (each[key] for each in (function, call) for key in _ARGUMENTS if each.get(key) is not None)
        arguments: Any = next(given, None)
        if arguments is None and (unread := {key for key, item in function.items() if item} - _BESIDE_ARGUMENTS):
            raise BadExample("wrong type", f"the call of {name} has {min(unread)}, and no arguments")
        arguments = {} if arguments is None else arguments
        if isinstance(arguments, str):
            arguments = parse_json(arguments or "{}", f"the arguments of the call of {name}")
        if not isinstance(arguments, dict):
            raise BadExample("wrong type", f"the arguments of the call of {name} must be an object")
        arguments = as_written(arguments, f"the call of {name}")
        as_json(arguments, f"the arguments of the call of {name}")
        identifier = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identifier, "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(as_written(value, what), ensure_ascii=False)
    except TypeError as error:  # a table may hold a date or bytes
        raise BadExample("wrong type", f"{what} must be JSON: {error}") from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them, of which the whole or each may be JSON text."""
    value = parse_json(value, what) if isinstance(value, str) else value
    listed = value if isinstance(value, list) else [] if value is None else [value]
    found = [parse_json(each, what) if isinstance(each, str) else each for each in listed]
    if not all(isinstance(each, dict) for each in found):
        raise BadExample("wrong type", f"{what} must be a list of objects")
    return found
