"""The public names, arguments and flags of whichever trta is imported, as plain data."""

import inspect

from trta_bench import cli


def arguments(function):
    """Name, kind and default of each. A default that is no literal is only marked as one."""

    def default(value):
        literal = isinstance(value, bool | int | float | str | tuple | None)
        return "required" if value is inspect.Parameter.empty else repr(value) if literal else "..."

    found = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in found]


def flags():
    """For each command, its flags with the number of values and the choices that each takes."""
    (commands,) = [action for action in cli.parser()._actions if action.dest == "command"]
    return {
        command: {
            name: {"nargs": action.nargs, "choices": action.choices and list(action.choices)}
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }
