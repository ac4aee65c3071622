"""The devices that a step can run on."""
