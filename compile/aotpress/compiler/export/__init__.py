"""From a module and a call to an exported program."""
