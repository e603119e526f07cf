"""From an exported program to native code."""
