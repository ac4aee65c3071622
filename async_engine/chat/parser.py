"""Parts a reply into reasoning, text and tool calls as it arrives."""

import json
import re

from headrace.chat.conversation import NAME_CHARACTERS
from headrace.chat.cursor import Cursor, Reading
from headrace.chat.formats import END_THINK, THINK
from headrace.chat.reply import ReplyShape
from headrace.checks import json_copy
from headrace.results import Part, merged

_in_name = re.compile(NAME_CHARACTERS).match


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.marks = () if shape.thought == "over" else (THINK, END_THINK)
        """`is_reasoning` changes only where one of these ends."""
        self._cursor = Cursor()
        # An object that held its own generator would be a cycle, if the reply were never finished.
        self._descent = _Descent(shape, self._cursor)
        self._reading = self._descent.reply()

    @property
    def is_reasoning(self) -> bool:
        return self._descent.is_reasoning

    def feed(self, text: str, hidden: bool = False) -> None:
        """Hidden text can be a tag, but is never given out."""
        self._cursor.add(text, hidden)
        next(self._reading, None)

    def finish(self) -> None:
        self._cursor.ended = True
        next(self._reading, None)

    def take(self) -> tuple[Part, ...]:
        parts, self._cursor.parts = self._cursor.parts, []
        return tuple(parts) if len(parts) < 2 else merged(parts)


class _Descent:
    """Recursive descent that looks ahead by one tag at most, so a character's cost is constant.

    Whatever turns out not to be a call is still held by the cursor, and leaves as text.
    """

    def __init__(self, shape: ReplyShape, cursor: Cursor) -> None:
        self.is_reasoning = shape.thought == "open"
        self._shape = shape
        self._format = shape.call_format
        self._names = {tool.name for tool in shape.tools}
        self._cursor = cursor
        self._has_called = False

    def reply(self) -> Reading[None]:
        cursor, shape = self._cursor, self._shape
        if shape.thought == "possible":
            yield from cursor.skip()
            self.is_reasoning = yield from cursor.accept(THINK)
        if self.is_reasoning:
            if shape.thought == "possible" or not shape.continued:
                yield from cursor.skip()
                cursor.drop()
            yield from self._reasoning()
        if shape.tools:
            yield from self._answer_with_calls()
        if self._has_called and not (yield from cursor.peek()):
            cursor.drop()
        yield from cursor.emit_until("text", "")
        cursor.emit("text")

    def _reasoning(self) -> Reading[None]:
        cursor = self._cursor
        while True:
            yield from cursor.emit_until("reasoning", END_THINK[0])
            if (yield from cursor.accept(END_THINK)) or not (yield from cursor.peek()):
                break
            cursor.position += 1
            cursor.emit("reasoning")
        self.is_reasoning = False
        yield from cursor.skip("\n".__eq__)
        cursor.drop()

    def _answer_with_calls(self) -> Reading[None]:
        """Returns at the end, or where no more calls can come. Only whitespace is then held."""
        cursor, opener = self._cursor, self._format.opener
        yield from cursor.skip()
        if self._format.bare and not self._shape.continued and (yield from cursor.sees("{")):
            yield from self._calls(bare=True)
        while True:
            yield from cursor.skip()
            if (yield from cursor.accept(opener)):
                yield from self._calls()
            elif self._shape.formatted or not (yield from cursor.peek()):
                return
            else:
                cursor.position += 1
                cursor.emit("text")
                yield from cursor.emit_until("text", opener[0])

    def _calls(self, bare: bool = False) -> Reading[None]:
        """All that follows one opener."""
        cursor, call_format = self._cursor, self._format
        yield from self._punctuation(call_format.bracket)
        while (yield from self._named_call() if call_format.name_end else self._json_call(bare)):
            cursor.drop()
            if not (yield from self._punctuation(call_format.separator)):
                yield from cursor.skip()
                # A limit or a cancel may fall inside the closer, which is still no answer.
                if (yield from cursor.accept_start(call_format.closer)):
                    cursor.drop()
                return
        cursor.emit("text")

    def _named_call(self) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.skip()
        name = yield from cursor.skip(_in_name)
        if (yield from self._punctuation(self._format.id_mark)):
            yield from cursor.skip(_in_name)
        if not name or not (yield from self._punctuation(self._format.name_end)):
            return False
        yield from cursor.skip()
        if not (yield from cursor.sees("{")):
            return False
        self._open(name)
        yield from self._json_value(streamed=True)
        return True

    def _json_call(self, bare: bool) -> Reading[bool]:
        """Without an opener it may be an answer in JSON, so it must look the part throughout."""
        cursor = self._cursor
        name, arguments, is_open, mark = "", "{}", False, "{"
        while (yield from self._punctuation(mark)):
            is_first, mark = mark == "{", ","
            yield from cursor.skip()
            key = yield from self._json_value()
            if not (yield from self._punctuation(":")):
                return False
            yield from cursor.skip()
            holds_arguments = key in ('"arguments"', '"parameters"') and not is_open
            if bare and is_first and key not in ('"name"', '"type"'):
                return False
            if holds_arguments and name and (yield from cursor.sees("{")):
                self._open(name)
                is_open = True
                yield from self._json_value(streamed=True)
                continue
            value = yield from self._json_value()
            if holds_arguments:
                arguments = _object_in(value)
            elif key == '"name"' and not is_open and re.fullmatch(f'"{NAME_CHARACTERS}+"', value):
                name = value[1:-1]
                if bare and name not in self._names:
                    return False
            elif (key, value) != ('"type"', '"function"') and (bare or key != '"id"'):
                return False
        if is_open:
            # A missing brace spoils nothing, but what was read since the arguments is not dropped.
            return (yield from self._punctuation("}")) or not cursor.since(0).strip()
        if bare or not (name and arguments and (yield from self._punctuation("}"))):
            return False
        self._open(name)
        cursor.parts.append(Part("arguments", arguments))
        return True

    def _json_value(self, streamed: bool = False) -> Reading[str]:
        """Finds the end of a string, object or array, and does not check what lies between."""
        cursor, call_format = self._cursor, self._format
        start, depth, in_string, escaped = cursor.position, 0, False, False
        while character := (yield from cursor.peek()):
            if in_string:
                in_string, escaped = escaped or character != '"', character == "\\" and not escaped
            elif character == '"':
                in_string = True
            elif (not depth and character not in "{[") or (
                # A tag ends a value whose brackets were never closed.
                character in "<["
                and (
                    (yield from cursor.sees(call_format.opener))
                    or (yield from cursor.sees(call_format.closer))
                )
            ):
                break
            else:
                depth += (character in "{[") - (character in "}]")
            cursor.position += 1
            if streamed:
                cursor.emit("arguments")
            if not depth and not in_string:
                break
        return "" if streamed else cursor.since(start)

    def _punctuation(self, literal: str) -> Reading[bool]:
        if literal:
            yield from self._cursor.skip()
        return (yield from self._cursor.accept(literal))

    def _open(self, name: str) -> None:
        self._has_called = True
        self._cursor.drop()
        self._cursor.parts.append(Part("call", name))


def _object_in(value: str) -> str:
    """A JSON object, which some models wrap in a string. Empty if there is none."""
    try:
        text: str = json_copy("arguments", json.loads(value)) if value[:1] == '"' else value
    except ValueError:
        return ""
    return text if text.startswith("{") else ""
