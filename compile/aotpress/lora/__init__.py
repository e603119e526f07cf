"""LoRAs: peft's layers, and their matrices as inputs of a graph."""
