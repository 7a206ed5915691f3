"""The devices that plans run on."""
