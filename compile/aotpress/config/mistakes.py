"""What to write, where a key has a value of the wrong type."""

from __future__ import annotations

import json

from pydantic_core import ErrorDetails


def described(error: ErrorDetails) -> str:
    path = [each for each in error["loc"] if isinstance(each, str)]
    given, key = error["input"], path[-1] if path else ""
    match error["type"]:
        case "tuple_type" if key == "examples":
            return "it takes a list of tables. Write [[examples]], with two brackets, above each."
        case "tuple_type":
            item = json.dumps(given)[:80] if isinstance(given, str) else "..."
            return f"it takes a list. Write {key} = [{item}]."
        case "dict_type" | "model_type":
            return f"it takes a table. Write [{'.'.join(path)}], and its keys below that."
        case "string_type":
            return "it takes text. Put that in quotes."
        case "bool_type" | "bool_parsing":
            return "write true or false, without quotes."
        case "int_type" | "int_parsing" | "int_from_float":
            return "write a whole number."
        case "float_type" | "float_parsing":
            return "write a number."
    return error["msg"].removeprefix("Value error, ")
