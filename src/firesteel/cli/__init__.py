"""The command `firesteel`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from firesteel.errors import OptionError
from firesteel.version import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    ours, program = _split_at_program(arguments) if arguments[:1] == ["run"] else (arguments, [])
    parser = _parser()
    options = parser.parse_args(ours)
    try:
        return _dispatch(options, program)
    except OptionError as error:
        parser.exit(2, f"firesteel: {error}\n")


def _dispatch(options: argparse.Namespace, program_arguments: list[str]) -> int:
    if options.command == "run":
        from firesteel.cli.launcher import run

        return run(options.program, program_arguments, is_module=options.is_module, report=options.report)
    if options.command == "replay":
        from firesteel.verify.reproducers.script import replay

        return replay(options.reproducer)
    from firesteel.cli import doctor

    if options.command == "doctor":
        return doctor.examine()
    return doctor.clear_cache() if options.action == "clear" else doctor.describe_cache()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="firesteel", description="A just-in-time compiler for PyTorch programs.")
    parser.add_argument("--version", action="version", version=f"firesteel {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", usage=usage)

    usage = "firesteel run [-h] [--report FILE] (script.py | -m module) [ARGUMENTS ...]"
    run = command("run", "run an unchanged script, with torch.compile served by firesteel", usage)
    run.add_argument("--report", metavar="FILE", help="write an HTML report there when the script ends")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("program", help="the script or module; all that follows is its own arguments")
    command("doctor", "print versions, processor, threads and cache, and run a self-check")
    command("cache", "describe or empty the disk cache").add_argument("action", choices=["info", "clear"])
    replay = command("replay", "run the reproducer that a mismatch or a compiler fault left")
    replay.add_argument("reproducer", nargs="?", help="the path that the warning or error named; else the newest")
    return parser


def _split_at_program(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split off what follows the program's name, which is the program's even if it looks like our options."""
    position = 1
    while position < len(arguments) and arguments[position].startswith("-"):
        takes_value = len(arguments[position]) > 2 and "--report".startswith(arguments[position])
        position += 1 + takes_value
    return arguments[: position + 1], arguments[position + 1 :]
