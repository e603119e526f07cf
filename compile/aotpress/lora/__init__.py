"""LoRAs: peft's layers and the hooks of `set_loras`, and their matrices as inputs of a graph."""
