"""A conversation to text, through the model's template."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from headrace.chat.conversation import Conversation
from headrace.chat.formats import END_THINK, FALLBACK, THINK, format_of
from headrace.chat.history import as_plain_text, for_native_tools
from headrace.chat.quoting import Quoter, RenderedChat, new_marker
from headrace.errors import InvalidRequest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Thought = Literal["possible", "open", "over"]
"""Where the prompt leaves the reply's reasoning."""

_TAG = re.compile(r"<.+>|\[.+\]")


class ChatTemplate:
    def __init__(self, source: "PreTrainedTokenizerBase", special_texts: Sequence[str]) -> None:
        self._source = source
        named = source.chat_template or ""
        if not isinstance(named, dict):
            named = {"default": named}
        default = named.get("default", "")
        for_tools = named.get("tool_use") or default  # As transformers chooses.
        self._native_format = format_of(for_tools)
        self._default_knows_calls = format_of(default) is not None
        self.call_format = self._native_format or FALLBACK
        templates = f"{for_tools} {default}"
        self.thinks = THINK in templates or END_THINK in templates
        written = f"{templates} {self.call_format.opener} {self.call_format.closer}"
        self.tags = {
            token.content: token_id
            for token_id, token in source.added_tokens_decoder.items()
            if not token.special and _TAG.fullmatch(token.content) and token.content in written
        }
        """Tokens that give the prompt its structure, though they are not marked as special."""
        self._quoter = Quoter(special_texts, list(self.tags))
        # transformers takes the template's variables and its own options as the same keywords.
        options = inspect.signature(source.apply_chat_template).parameters.keys() - {"documents"}
        self._reserved = {*options, *source.special_tokens_map, "messages", "conversations", "self"}

    def render(self, conversation: Conversation) -> RenderedChat:
        """The conversation, up to where the assistant's reply goes on."""
        if not self._source.chat_template:
            raise InvalidRequest(
                "messages cannot be used, as this model has no chat template: send a text prompt",
                "messages",
            )
        if taken := self._reserved.intersection(conversation.variables):
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs"
            )
        marker, tools = new_marker(), conversation.tools
        # Templates look for tags in the assistant's text, and a system message may teach them.
        messages = [
            message
            if message["role"] in ("system", "assistant")
            else message | {"content": self._quoter.mask_tags(message["content"], marker)}
            for message in conversation.messages
        ]
        if self._native_format and (tools or self._default_knows_calls):
            messages = for_native_tools(messages, self._native_format)
        else:
            messages, tools = as_plain_text(messages, tools, bool(tools) and self._has_system), []
        arguments = {
            "conversation": messages,
            "tools": [tool.for_template() for tool in tools] or None,
            "add_generation_prompt": not conversation.continued,
            "continue_final_message": conversation.continued,
        }
        return self._quoter.render(self._apply, conversation.variables | arguments, marker)

    def _apply(self, **arguments: Any) -> str:
        try:
            return str(self._source.apply_chat_template(tokenize=False, **arguments))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"the model's chat template refused the messages: {error}", "messages"
            ) from error

    @cached_property
    def _has_system(self) -> bool:
        """Some templates refuse a system message, and some drop it."""
        messages = [{"role": "system", "content": "271828"}, {"role": "user", "content": "hi"}]
        with suppress(InvalidRequest):
            return "271828" in self._apply(conversation=messages)
        return False


def thought_after(conversation: Conversation, rendered: RenderedChat) -> Thought:
    # Only the very end of the prompt is the reply's own: a user may write these tags too.
    if conversation.continued and (begun := conversation.messages[-1]["content"].strip()):
        return "open" if begun.startswith(THINK) and END_THINK not in begun else "over"
    ending = rendered.text.rstrip()
    if ending.endswith(THINK):
        return "open"
    return "over" if ending.endswith(END_THINK) else "possible"
