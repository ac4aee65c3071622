"""An environment variable for each argument of a command, whoever added the argument."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any

_SWITCH_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

# For a service named headrace-serve, Kubernetes sets HEADRACE_SERVE_PORT=tcp://10.0.0.1:8000,
# HEADRACE_SERVE_SERVICE_HOST and more in every pod of the namespace.
_SERVICE_LINK = re.compile(
    r"\w+_(PORT=(tcp|udp|sctp)://|SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=)"
)


class ParserWithVariables(argparse.ArgumentParser):
    """With a prefix, what the command line leaves out is taken from the environment.

    The result then lists the names in `used_variables`, and misspelt ones in `unknown_variables`.
    `check` gets a destination and its value, and may raise `ArgumentTypeError`.
    """

    def __init__(
        self,
        *,
        prefix: str | None = None,
        check: Callable[[str, Any], None] = lambda *_: None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._prefix, self._check = prefix, check

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._prefix is None:
            return super().parse_known_args(args, namespace)
        actions = {
            self._prefix + _name_of(action): action
            for action in self._actions
            if action.dest != "help"
        }
        texts = _variables(self._prefix)
        offered = {name: action for name, action in actions.items() if name in texts}
        flags = namespace or argparse.Namespace()
        for name, action in actions.items():
            if not action.option_strings:
                action.required = name not in offered
        for action in offered.values():
            # In place of the default. No argument gives None, so it shows what was left out.
            setattr(flags, action.dest, None)
        flags, rest = super().parse_known_args(args, flags)

        flags.used_variables = [name for name in offered if _is_unset(flags, offered[name])]
        flags.unknown_variables = sorted(texts.keys() - actions.keys())
        for name in flags.used_variables:
            try:
                self._apply(offered[name], texts[name], flags)
            except argparse.ArgumentTypeError as error:
                self.error(f"variable {name}: {error}")
        return flags, rest

    def _apply(self, action: argparse.Action, text: str, flags: argparse.Namespace) -> None:
        repeats = isinstance(action, argparse._AppendAction)
        words = re.split(r"\s*,\s*", text) if repeats else [text]
        if not all(words):
            # More likely a setting that failed to load than a wish for the default.
            raise argparse.ArgumentTypeError("it is empty, or has an empty item")
        if action.nargs == 0 and not _is_on(text):
            delattr(flags, action.dest)
            if action.default is not argparse.SUPPRESS:
                setattr(flags, action.dest, action.default)
            return
        for word in words:
            action(self, flags, _value_of(action, word))
        self._check(action.dest, getattr(flags, action.dest))


def _variables(prefix: str) -> dict[str, str]:
    return {
        name: text
        for name, text in os.environ.items()
        if name.startswith(prefix) and not _SERVICE_LINK.match(f"{name}={text}")
    }


def _name_of(action: argparse.Action) -> str:
    name = action.option_strings[-1] if action.option_strings else action.dest
    return name.lstrip("-").replace("-", "_").upper()


def _is_unset(flags: argparse.Namespace, action: argparse.Action) -> bool:
    return getattr(flags, action.dest) is None


def _is_on(text: str) -> bool:
    if text.lower() not in _SWITCH_VALUES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_SWITCH_VALUES)}")
    return _SWITCH_VALUES[text.lower()]


def _value_of(action: argparse.Action, text: str) -> Any:
    try:
        value = action.type(text) if callable(action.type) else text
    except ValueError:
        noun = "a whole number" if action.type is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun}") from None
    if action.choices and value not in action.choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(action.choices)}")
    return value
