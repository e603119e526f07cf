"""Stand-ins for the platform: the Hub, Jobs, sign-in, ZeroGPU and a Space's disk."""
