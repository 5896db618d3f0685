"""Run the real command from a benchmark."""

import json
import subprocess
import sys


def argv(*arguments):
    return [sys.executable, "-m", "gpubench", *map(str, arguments), "--json", "--quiet"]


def gpubench(*arguments):
    """The JSON that it prints."""
    return json.loads(subprocess.run(argv(*arguments), stdout=subprocess.PIPE, check=True).stdout)
