"""The precision `tuned`: finds the fastest plan whose pictures stay within a bound."""
