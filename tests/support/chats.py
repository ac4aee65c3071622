"""Messages, tools and scripted replies for the tests of chat."""

import re


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **fields):
    """Each call is (id, name, arguments)."""
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls, **fields}


def tool_result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def generated(tokenizer, text, spell_tags=False):
    """The ids of a model that writes this text."""
    tags = {} if spell_tags else tokenizer.added_ids
    pieces = re.split(f"({'|'.join(map(re.escape, tokenizer.added_ids))})", text)
    encoded = ([tags[p]] if p in tags else tokenizer.encode_fragment(p) for p in pieces)
    return [token_id for token_ids in encoded for token_id in token_ids]


def written_calls(family, *calls):
    """As that family writes these (name, arguments)."""
    if family == "mistral named":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls)
    key = "parameters" if family == "llama" else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    if family == "llama":
        return "; ".join(objects)
    if family == "mistral list":
        return f"[TOOL_CALLS] [{', '.join(objects)}]"
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
