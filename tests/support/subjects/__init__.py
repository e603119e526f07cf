"""Models and changes to them, for the guard and the gate to be tried on."""
