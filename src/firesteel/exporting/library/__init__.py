"""From an `ExportedProgram` to the files of its folder, with no compiler or linker. Start at `files.py`."""
