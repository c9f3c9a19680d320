"""The command line. `xraydet COMMAND ...` and `python tools/COMMAND.py ...` both call `main`."""

import io
import sys

from xraydet.cli.allocator import reexec_with_malloc_tunables
from xraydet.errors import format_suggestions

COMMANDS = {
    "train": "Train a detector, or resume a run",
    "eval": "Score a checkpoint, or another tool's predictions, on a split",
    "predict": "Find prohibited items in scans",
    "calibrate": "Set the alarm thresholds for a false-alarm rate",
    "export": "Convert a detector for ONNX Runtime, OpenVINO or TensorRT",
    "audit": "Check a dataset for invalid files, leaks and wrong labels",
    "convert": "Write a dataset with its splits as YOLO or COCO, for other tools",
    "profile": "Measure a model's size, latency and memory",
    "explain": "Draw heat maps for detections",
    "report": "Compare runs in tables",
}
HELP_FLAGS = ("--help", "-h")


def main(*leading_arguments: str) -> None:
    """Run the program with `leading_arguments`, followed by those in `sys.argv`."""
    arguments = [*leading_arguments, *sys.argv[1:]]
    if arguments[:1] == ["train"]:
        reexec_with_malloc_tunables()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows encodes redirected output in a legacy code page.
    run_cli(*arguments)


def run_cli(command: str = "--help", *arguments: str) -> None:
    """Run a command in this process, and raise SystemExit if it fails."""
    if command in HELP_FLAGS:
        listing = "".join(f"  {name:11}{summary}\n" for name, summary in COMMANDS.items())
        usage = "usage: xraydet COMMAND [key=value ...] [--multirun] [--help]"
        sys.stdout.write(f"{usage}\n\n{listing}\nTry: xraydet train experiment=demo\n")  # one write, for `| head`
    elif command == "--version":
        from xraydet.version import get_code_version

        print(get_code_version())
    elif command not in COMMANDS:
        sys.exit(f"Error: There is no command '{command}'. {format_suggestions(command, COMMANDS)}")
    else:
        from xraydet.cli.app import run_command

        run_command(command, list(arguments))
