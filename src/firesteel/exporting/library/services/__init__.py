"""What a library asks of the system that it runs on: files, memory and threads. Start at `interface.py`."""

from firesteel.exporting.library.services.interface import Services
from firesteel.exporting.library.services.linux import Linux
from firesteel.exporting.library.services.windows import Windows

SERVICES: dict[str, Services] = {"linux": Linux(), "windows": Windows()}  # by the name of a `System`
